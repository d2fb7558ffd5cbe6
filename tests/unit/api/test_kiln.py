"""`Kiln`, as a program uses it."""

import os
import subprocess
import sys
import threading
from pathlib import Path

import pytest

import vllm_kiln
from support.devices import CHECKOUT
from support.mirror import PASSWORD, Mirror, vllm_release, wheel
from support.site import this_site
from vllm_kiln import BuildError, Kiln, KilnError, Plan, UsageError

VENDOR = """
    base = { image = "card", python = "3.12", glibc = "2.35" }
    vllm = { version = "0.32.0", source = "base" }
    python.packages = ["web"]
"""
PATCH = (
    "--- a/vllm/timeouts.py\n+++ b/vllm/timeouts.py\n@@ -1,2 +1,2 @@\n CONNECT = 1\n-READ = {}\n+READ = 9\n"
)


@pytest.fixture
def sites(tmp_path):
    """Makes an environment whose own mirror, CA and cache hold that version of `web`."""
    mirrors = []

    def make(version):
        (folder := tmp_path / version).mkdir()
        mirrors.append(mirror := Mirror(folder))
        for release in (wheel("uv", "0.13.0"), wheel("web", version), vllm_release("0.32.1")):
            mirror.publish(release)
        (folder / "kiln.toml").write_text(f'ca_bundle = "{mirror.ca}"\nmirrors.python = "{mirror.index}"\n')
        return {**os.environ, "KILN_CONFIG": f"{folder}/kiln.toml", "KILN_CACHE_DIR": f"{folder}/cache"}

    yield make
    for mirror in mirrors:
        mirror.close()


def test_it_lists_plans_and_renders_with_no_engine_and_prints_nothing(images, tmp_path, capfd):
    images.add("team", 'extends = "cpu"\npython.packages = ["orjson"]')
    events = []
    kiln = Kiln(images=str(images), progress=events.append)
    assert {"cpu", "team"} < {device.name for device in kiln.devices()}
    plan = kiln.plan("team", platform="amd64")
    assert isinstance(plan, Plan)
    assert [layer.name for layer in plan.layers] == ["base", "dependencies", "vllm", "patches", "plugin"]
    assert kiln.render(plan, tmp_path).read_text() == plan.dockerfile
    assert [(event.kind, "lock --device team" in event.text) for event in events] == [("note", True)]
    assert tuple(capfd.readouterr()) == ("", "")


@pytest.mark.parametrize(
    ("call", "exit_code", "said"),
    [
        (lambda kiln: kiln.plan("cpuu"), 2, "Did you mean 'cpu'?"),
        (lambda kiln: kiln.plan("ascend*"), 2, "names several devices"),
        (lambda kiln: kiln.build("cpu", no_smok=True), 2, "Did you mean 'no_smoke'?"),
        (lambda kiln: kiln.build("cpu", require="gpu"), 2, "require: Input should be"),
        (lambda kiln: kiln.smoke("it", vllm_arguments="--port 1"), 2, "vllm_arguments"),
        (lambda kiln: kiln.serve_config("cpu", "org/name", "helm"), 2, "docker, compose, k8s"),
        (lambda kiln: kiln.matrix(format="jenkins"), 2, "github, gitlab"),
        (lambda kiln: kiln.build("cpu"), 3, "Start Docker"),
        (lambda kiln: kiln.render("cpu", os.devnull), 3, "cannot be used"),
    ],
)
def test_a_failure_is_a_kiln_error_with_the_commands_exit_code(call, exit_code, said):
    with pytest.raises(KilnError) as raised:
        call(Kiln())
    assert (raised.value.exit_code, said in str(raised.value), bool(raised.value.remedy)) == (
        exit_code,
        True,
        True,
    )


def test_two_kilns_keep_their_own_settings_and_leave_the_process_alone(images, sites):
    before, found = dict(os.environ), {}

    def lock(version, environment):
        state = Kiln(images, environment=environment).lock(f"v{version}", platform="amd64")
        found[version] = [file.version for file in state.lock.python]

    for version in "12":
        images.add(f"v{version}", VENDOR)
    threads = [threading.Thread(target=lock, args=(version, sites(version))) for version in "12"]
    for action in (threading.Thread.start, threading.Thread.join):
        list(map(action, threads))
    assert (found, dict(os.environ)) == ({"1": ["1"], "2": ["2"]}, before)


def test_no_error_or_event_holds_a_password(images):
    images.add("mine", VENDOR)
    events, environment = [], {**os.environ, "PIP_INDEX_URL": f"http://me:{PASSWORD}@127.0.0.1:9/simple"}
    with pytest.raises(KilnError, match="cannot be reached") as raised:
        Kiln(images, progress=events.append, environment=environment).lock("mine", platform="amd64")
    assert [event.kind for event in events][-2:] == ["started", "failed"]
    assert PASSWORD not in f"{raised.value} {raised.value!r} {events}"


def test_a_patch_that_does_not_fit_stops_a_dry_run(images, sites):
    kiln, text = (
        Kiln(images, environment=sites("1")),
        'extends = "cpu"\n[vllm]\nversion = "0.32.1"\npatches = ["read.patch"]\n',
    )
    text += 'remove_patches = ["cpu-slot-mapping", "kv-transfer-abort"]'
    folder = images.add("mine", text, {"read.patch": PATCH.format(2)})
    ((plan, lock),) = kiln.dry_run("mine", platform="amd64")
    assert (plan.device.name, lock.is_fresh) == ("mine", False)
    (folder / "read.patch").write_text(PATCH.format(5))
    with pytest.raises(BuildError, match=r"(?s)mine/device.toml: .* vLLM 0.32.1:\n  read: .*timeouts.py"):
        kiln.dry_run("mine", platform="amd64")


@pytest.mark.parametrize(
    ("address", "is_direct"),
    [("https://a.example/x", False), ("https://me:x@b.lab.test:8/x", True), ("http://10.1.2.3:5000", True)],
)
def test_the_sites_proxy_is_used_except_for_its_own_hosts(address, is_direct):
    Path(os.environ["KILN_CONFIG"]).write_text(
        'proxy = "http://127.0.0.1:9"\nno_proxy = ".lab.test, 10.0.0.0/8"'
    )
    assert this_site().proxies_for(address).get("https") == (None if is_direct else "http://127.0.0.1:9")
    assert "https_proxy" not in os.environ


def test_what_is_exported_exists_and_the_bootstrap_can_import_the_package_with_no_library():
    assert all(isinstance(getattr(vllm_kiln, name), type) for name in vllm_kiln.__all__)
    assert issubclass(UsageError, KilnError)
    assert Path(vllm_kiln.__file__).with_name("py.typed").exists()
    subprocess.run([sys.executable, "-S", "-c", "import vllm_kiln.bootstrap"], cwd=CHECKOUT, check=True)
