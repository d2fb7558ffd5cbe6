"""What each engine is asked for. No machine of ours has SELinux, so its labels are tested only here."""

import socket
from pathlib import Path
from types import SimpleNamespace

import pytest

from support.fake_engine import FakeApi
from support.site import this_site
from vllm_kiln.engine.connecting import connect
from vllm_kiln.engine.launch import Launch, host_settings, run_flags
from vllm_kiln.engine.traits import Traits
from vllm_kiln.errors import UnavailableError, UsageError
from vllm_kiln.host.hardware import Hardware
from vllm_kiln.host.wiring import Wiring

SELINUX, PODMAN = Traits(has_selinux=True), Traits("5.8.2", is_podman=True)


def launch(model="/data/llama", **wiring):
    return Launch("it", "serve", (), mounts={"/model": Path(model)}, wiring=Wiring(**wiring))


def test_selinux_labels_the_model():
    settings = host_settings(launch(), SELINUX)
    assert settings["binds"] == ["/data/llama:/model:ro,z"]
    assert settings["mounts"] == []
    assert settings["security_opt"] is None
    assert run_flags(launch(), SELINUX) == ["-v", "/data/llama:/model:ro,z"]


@pytest.mark.parametrize(
    "given",
    [launch(mounts=("/usr/local/dcmi",)), launch(nodes=("/dev/kfd",)), launch(gpus=("0",)), launch("/a:b")],
)
def test_selinux_relabels_nothing_beside_a_card_or_where_it_cannot_be_written(given):
    settings = host_settings(given, SELINUX)
    assert settings["binds"] is None
    assert settings["security_opt"] == ["label=disable"]
    assert "/model" in [mount["Target"] for mount in settings["mounts"]]
    assert "label=disable" in run_flags(given, SELINUX)
    assert host_settings(given, Traits())["security_opt"] is None


def test_rootless_podman_keeps_the_users_groups():
    rootless, given = Traits(is_podman=True, is_rootless=True), launch(groups=("44",))
    settings = host_settings(given, rootless)
    assert settings["group_add"] == []
    assert settings["annotations"] == {"run.oci.keep_original_groups": "1"}
    assert run_flags(given, rootless)[:2] == ["--group-add", "keep-groups"]
    assert host_settings(given, PODMAN)["group_add"] == ["44"]


def test_the_podman_line_names_gpus_by_cdi(kiln, host):
    host.install("cuda", "10de:2330")
    host.add("/sys/fs/selinux/enforce", "1")
    line = kiln("serve", "--device=cuda", "--model=org/name", "--cards=1,2", "--print=podman").out
    assert line.startswith("podman run ")
    assert "--device nvidia.com/gpu=1 --device nvidia.com/gpu=2 --security-opt label=disable" in line
    assert "--gpus" not in line


def test_what_this_machine_lacks_is_mounted_from_the_engines_host(tmp_path):
    sent = Launch(
        "it", "serve", (), mounts={"/model": Path("/only/there"), "/config": tmp_path}
    ).with_copies()
    assert sent.copies == {"/config": tmp_path}
    assert sent.host_mounts == {"/model": Path("/only/there")}


@pytest.mark.parametrize(
    ("address", "name", "is_remote"),
    [
        ("unix:///a", socket.gethostname(), False),
        ("unix:///a", "runner", True),
        ("tcp://a", socket.gethostname(), True),
    ],
)
def test_a_socket_of_another_host_is_remote(address, name, is_remote):
    api = SimpleNamespace(
        version=FakeApi().version, info=lambda: {"Name": name, "SecurityOptions": ["name=selinux"]}
    )
    assert Traits.of(api, address).is_remote == is_remote
    assert Traits.of(api, address).has_selinux


def test_a_podman_that_would_drop_the_gpu_is_named():
    (finding,) = Traits("5.3.1", is_podman=True).limits(Hardware(gpus=True))
    assert finding.status == "missing"
    assert "5.4" in finding.remedy
    assert not list(PODMAN.limits(Hardware(gpus=True)))


def test_podmans_socket_is_found_where_docker_has_none(monkeypatch, tmp_path):
    (tmp_path / "podman").mkdir()
    (tmp_path / "podman/podman.sock").touch()
    monkeypatch.delenv("DOCKER_HOST")
    monkeypatch.setenv("XDG_RUNTIME_DIR", str(tmp_path))
    monkeypatch.setattr("os.path.exists", lambda path: Path(path).exists() and "docker.sock" not in str(path))
    FakeApi().connected(monkeypatch)
    assert connect(this_site()).site.environment["DOCKER_HOST"] == f"unix://{tmp_path}/podman/podman.sock"


def test_ssh_says_why_it_failed_and_takes_no_password(monkeypatch):
    monkeypatch.setenv("DOCKER_HOST", "ssh://127.0.0.1:9")
    with pytest.raises(UnavailableError, match=r"Connection refused|No such file"):
        connect(this_site())
    monkeypatch.setenv("DOCKER_HOST", "ssh://me:hunter22@127.0.0.1:9")
    with pytest.raises(UsageError, match="key or an agent"):
        connect(this_site())
