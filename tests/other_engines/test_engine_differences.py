"""What differs between engines, on a small image."""

import json
import os
import shlex

import pytest

from support.devices import docker, run_kiln
from support.engine import build
from support.fake_host import FakeHost
from support.mirror import PASSWORD
from support.other_engines import buildkit_of
from support.other_engines import docker as new_docker
from support.random_changes import check_random_changes
from support.registry import LOGIN, error_answer, run
from support.registry import PASSWORD as REGISTRY_PASSWORD
from support.relay_check import check_relay
from support.site import cache_folder, this_site
from support.vendor_bases import saved_bytes
from vllm_kiln._util.platforms import parse_platform
from vllm_kiln.devices.catalog import Catalog
from vllm_kiln.engine.builders import BuildJob, choose_builder
from vllm_kiln.engine.connecting import connect
from vllm_kiln.engine.containers import run_to_end
from vllm_kiln.engine.launch import Launch
from vllm_kiln.engine.loading import config_digest
from vllm_kiln.engine.machine import machine_of
from vllm_kiln.errors import UnavailableError
from vllm_kiln.host.wiring import Wiring, wire
from vllm_kiln.locking.pins import pinned_base
from vllm_kiln.planning.context import write_tar
from vllm_kiln.planning.plan import plan_image

PUSH = ("--no-smoke", "--accept-evidence=static", "--push")
DOCTOR_SAYS = {
    "containerd": "with the containerd store",
    "podman": "  Podman 5.",
    "rootless": "rootless Podman 5.",
    "ssh": "with the overlay2 store, on ",
    "tcp": "with the overlay2 store, on ",
}


def shell(image, script, **more):
    output = run_to_end(connect(this_site()), Launch(image, "test", ["-ec", script], "sh", **more), 60)
    assert output.exit_code == 0, output
    return output.stdout.strip()


def test_doctor_names_the_engine_and_its_store(engine, small, request):
    output = run_kiln("doctor")
    assert DOCTOR_SAYS[request.node.callspec.params["engine"]] in output
    assert "free for the engine's images" in output


def test_a_budget_counts_the_bytes_of_files(engine, small):
    """20,000 files of one byte are 10 MB of tar headers, or 82 MB of disk blocks."""
    script = (
        "mkdir /many; cd /many; for n in $(seq 20000); do echo > $n; done; head -c 30000000 /dev/zero > 0"
    )
    device = 'extends = "small"\nsteps = [{{ script = "fill.sh" }}]\nsize_budget = "{} MB"'

    def added(name):
        output, _ = build(small, name, "--no-smoke", expect=4)
        return float(output.partition(f"{name} adds ")[2].split()[0])

    small.add("plain", 'extends = "small"\nsize_budget = "1 MB"')
    small.add("filled", device.format(1), {"fill.sh": script})
    plain, filled = added("plain"), added("filled")
    assert 29 <= filled - plain <= 31
    small.add("filled", device.format(round(filled) + 1))
    build(small, "filled", "--no-smoke")


def test_system_packages_get_a_network_and_no_secret_stays(engine, small, tmp_path):
    small.add("networked", 'extends = "small"\nsystem.apt = ["hello"]')
    _, image = build(small, "networked", "--no-smoke")
    assert shell(image["id"], "hello; ls /inputs /kiln-* 2>/dev/null || true") == "Hello, world!"
    assert PASSWORD.encode() not in saved_bytes(image["image"], tmp_path)


def test_a_build_with_no_cache_gives_the_image_that_the_machines_own_engine_does(
    engine, small, machines_digest, tmp_path
):
    fresh_cache = {"KILN_CACHE_DIR": str(tmp_path)}
    _, image = build(small, "small", "--no-smoke", "--no-cache", env=fresh_cache, umask=0o077)
    connected = connect(this_site())
    assert config_digest(connected, connected.find(image["id"])) == machines_digest


def test_a_captured_layer_on_its_parent_gives_the_containers_own_tree(engine, small, repo, tmp_path):
    check_random_changes(small, "small", repo, tmp_path)


def test_a_rebuilt_image_is_whole_and_is_pushed_compressed(engine, small, repo):
    """Its lower layers are not sent to the engine again."""
    patch = "--- /dev/null\n+++ b/vllm/team.py\n@@ -0,0 +1 @@\n+FIXED = True\n"
    small.add("patched", 'extends = "small"\nvllm.patches = ["fix.patch"]', {"fix.patch": patch})
    _, image = build(small, "patched", *PUSH, repo)
    assert shell(image["id"], "python -c 'from vllm.team import FIXED; print(FIXED)'") == "True"
    layers = json.loads(run("crane", "manifest", f"{repo}:patched-latest"))["layers"]
    assert sum(it["size"] for it in layers) < image["size"] / 2
    assert "PASS" in run("crane", "validate", "--remote", f"{repo}:patched-latest")
    assert build(small, "patched", "--no-smoke", "--no-cache")[1]["id"] == image["id"]


def test_a_failing_block_is_named_with_its_own_output(engine, small):
    block = "{% block after_vllm %}\nRUN echo fine\nRUN echo own words; false\n{% endblock %}"
    small.add("failing", 'extends = "small"\ntemplate = "team.j2"', {"team.j2": block})
    output, _ = build(small, "failing", "--no-smoke", expect=4)
    assert "team.j2, line 3: the block after_vllm failed:\n  | own words" in output


@pytest.mark.parametrize("network", ["none", "host"])
def test_a_layer_gets_the_network_that_it_asks_for(engine, small_build, network, tmp_path):
    connected, context = connect(this_site()), (tmp_path / "context").open("w+b")
    parent, builder = connected.find(small_build[1]["image"]), choose_builder(connected, "auto")
    write_tar({"Dockerfile": f"FROM {builder.name_of(parent)}\nRUN cat /proc/net/dev".encode()}, context)
    context.seek(0)
    log = connected.site.cache.new_log("small", "network")
    job = BuildJob(context, parent, "vllm-kiln/test:net", parent.platform, network, {}, True, {}, {})
    with context:
        assert builder.build(job, log)
    assert (" lo:" in log.text(), "docker0:" in log.text()) == (True, network == "host")


def test_the_form_without_mounts_builds_too(engine, small):
    small.add("classic", 'extends = "small"\npython.packages = ["six"]')
    _, image = build(small, "classic", "--no-smoke", "--engine=classic")
    assert shell(image["id"], "python -c 'import six'; ls /inputs 2>/dev/null || echo gone") == "gone"


def test_a_refused_push_says_what_to_do(engine, small, relay, repo):
    denial = error_answer(403, "DENIED", "requested access to the resource is denied")
    relay.intercept = lambda it: denial if it.command == "PUT" and "/manifests/" in it.path else None
    output, _ = build(small, "small", *PUSH, relay.via(repo), expect=6)
    assert "The push of" in output
    assert "docker login" in output


def test_a_login_reaches_the_engines_push(engine, small, secure_registry):
    _, image = build(small, "small", *PUSH, secure_registry.new_repository(), *LOGIN, input=REGISTRY_PASSWORD)
    assert image["tags"][-1] == "small-latest"


def test_only_a_base_that_its_registry_has_is_pinned_by_that_digest(engine, images, repo, tmp_path):
    images.add("vendor", f'base.image = "{repo}:1"\nvllm = {{ version = "0.32.0", source = "base" }}')
    pin_file = images.path / "vendor/linux-amd64.base.json"

    def locked_pin():
        run_kiln("lock", "--images", images, "--device=vendor", env={"KILN_PULL": "missing"})
        return json.loads(pin_file.read_text())

    (tmp_path / "file").write_text(repo)
    run("tar", "-cf", "root.tar", "file", cwd=tmp_path)
    docker("import", tmp_path / "root.tar", f"{repo}:1")
    docker("save", "--output", tmp_path / "base.tar", f"{repo}:1")
    assert locked_pin()["digest"] == ""

    docker("rmi", f"{repo}:1")
    run(
        "skopeo",
        "--insecure-policy",
        "copy",
        "--dest-tls-verify=false",
        f"docker-archive:{tmp_path}/base.tar",
        f"docker://{repo}:1",
    )
    manifest = json.loads(run("skopeo", "inspect", "--raw", "--tls-verify=false", f"docker://{repo}:1"))
    pin = locked_pin()
    digest = pin["digest"]
    assert digest == run("oras", "resolve", "--plain-http", f"{repo}:1").strip()
    assert pin["id"] == manifest["config"]["digest"]  # The same for every store.

    docker("rmi", f"{repo}:1", f"{repo}@{digest}", check=False)
    docker("load", "--input", tmp_path / "base.tar")
    plan = plan_image(images.load("vendor"), parse_platform(None))
    assert (
        pinned_base(connect(this_site()), plan.locker(this_site())).id
        == connect(this_site()).find(f"{repo}:1").id
    )


def test_a_saved_base_with_two_names_is_loaded(engine, small, small_build, tmp_path):
    docker("save", "--output", tmp_path / "base.tar", "vllm-kiln/small:latest", small_build[1]["image"])
    small.add("on-top", 'base.image = "absent"\nvllm = { version = "0.32.0", source = "base" }')
    _, image = build(small, "on-top", "--no-smoke", "--base-image", tmp_path / "base.tar")
    assert image["evidence"] == "static"


@pytest.mark.engines("containerd")
def test_a_name_with_two_platforms_answers_for_the_one_asked(engine, repo, tmp_path):
    for architecture in ("amd64", "arm64"):
        (tmp_path / architecture).write_text(architecture * (1 + 50_000 * (architecture == "arm64")))
        run("tar", "-cf", "root.tar", architecture, cwd=tmp_path)
        docker("import", f"--platform=linux/{architecture}", tmp_path / "root.tar", f"{repo}:{architecture}")
        docker("push", f"{repo}:{architecture}")
    docker("buildx", "imagetools", "create", f"--tag={repo}:both", f"{repo}:amd64", f"{repo}:arm64")
    for architecture in ("amd64", "arm64"):
        docker("pull", f"--platform=linux/{architecture}", f"{repo}:both")
    found = connect(this_site()).find(f"{repo}:both", "linux/arm64")
    assert (found.platform, found.size > 250_000) == ("linux/arm64", True)
    assert connect(this_site()).find(found.id)


@pytest.mark.engines("containerd")
def test_an_image_that_was_pulled_in_part_is_named(engine, small_build, repo, tmp_path):
    docker("save", "--output", tmp_path / "base.tar", small_build[1]["image"])
    copy = ("skopeo", "--insecure-policy", "copy", "--dest-tls-verify=false", "--dest-compress-level=1")
    run(*copy, f"docker-archive:{tmp_path}/base.tar", f"docker://{repo}:1")
    assert "has only a part of" in run_kiln(
        "smoke", "--image", f"{repo}:1", env={"KILN_PULL": "missing"}, expect=3
    )


def test_files_arrive_whole_whether_or_not_the_engine_sees_them(engine, small_build, tmp_path):
    (tmp_path / "my: model/part").mkdir(parents=True)
    for name, size in {"a": 0, "part/b é": 512, "c": (3 << 20) + 1}.items():
        (tmp_path / "my: model" / name).write_bytes(os.urandom(size))
    script = "find . -type f -exec sha256sum {} + | sort"
    arrived = shell(small_build[1]["id"], f"cd /model; {script}", mounts={"/model": tmp_path / "my: model"})
    assert arrived == run("sh", "-c", script, cwd=tmp_path / "my: model").strip()


@pytest.mark.engines("ssh", "tcp")
def test_the_cards_are_those_of_the_engines_host(engine, small, small_build):
    """The chips and nodes are made up, in the engine's own mount namespace."""
    host = FakeHost(engine.folder / "host")
    for _ in range(2):
        host.add_chip("cabc:0370")
    engine.on_its_host(f"""
        mount --bind {host.root}/sys/bus/pci/devices /sys/bus/pci/devices
        mkdir /run/dev; cp -a /dev/null /dev/zero /dev/urandom /dev/random /dev/tty /dev/full /run/dev
        for name in dev2 dev3 ipcm2 ipcm3 ctl; do mknod -m 660 /run/dev/cambricon_$name c 1 3; done
        chgrp 44 /run/dev/cambricon_*; mount --bind /run/dev /dev
    """)
    try:
        output = run_kiln("doctor")
        assert ("fit --device mlu370" in output, "--cards can name 2,3" in output) == (True, True)
        connected, hardware = connect(this_site()), Catalog().load("mlu370").spec.hardware
        machine = machine_of(connected, connected.find(small_build[1]["id"]), hardware)
        wiring = wire(hardware.model_copy(update={"locks_memory": False}), [3], machine, "10001:10001")
        assert wiring.groups == ("44",)
        assert (
            shell(small_build[1]["id"], "echo > /dev/cambricon_dev3; ls /dev/cambricon_dev*", wiring=wiring)
            == "/dev/cambricon_dev3"
        )
    finally:
        engine.on_its_host("umount /sys/bus/pci/devices; umount --lazy /dev")


@pytest.mark.engines("podman", "rootless")
def test_a_gpu_is_asked_for_by_its_cdi_name(engine, small_build):
    """The spec is made up, and names no card."""
    image, gpu = small_build[1]["id"], Wiring(gpus=("1",))
    with pytest.raises(UnavailableError, match="nvidia-ctk cdi generate"):
        shell(image, "true", wiring=gpu)
    devices = [{"name": name, "containerEdits": {"env": [f"CARD_{name}=here"]}} for name in "01"]
    spec = {"cdiVersion": "0.5.0", "kind": "nvidia.com/gpu", "devices": devices}
    engine.on_its_host(f"mkdir -p /run/cdi; echo {shlex.quote(json.dumps(spec))} > /run/cdi/nvidia.json")
    assert shell(image, "env | grep CARD_", wiring=gpu) == "CARD_1=here"


@pytest.mark.engines("containerd", "tcp")
def test_another_daemons_buildkit_builds_and_a_fresh_one_uses_its_registry_cache(engine, small, repo):
    small.add("far", 'extends = "small"\nsystem.apt = ["hello"]')
    cache, logs = f"type=registry,ref={repo}:cache,registry.insecure=true", []
    for option in (f"--cache-to={cache},mode=max", f"--cache-from={cache}"):
        with new_docker(containerd_store=True) as other, buildkit_of(other) as address:
            docker("buildx", "create", "--name=far", "--driver=remote", "--use", address)
            docker("buildx", "install")
            try:
                output, image = build(small, "far", "--builder=far", option, *PUSH, repo)
                assert ("with the builder far" in output, image["evidence"]) == (True, "static")
                logs.append(max(cache_folder("logs", "far").glob("*-whole-*.log")).read_text())
                docker("rmi", "--force", image["id"])
                # The builder in use cannot see the engine's layers, so it is not the one for a plain build.
                small.add("near", f'extends = "small"\nenv.RUN = "{len(logs)}"')
                build(small, "near", "--no-smoke")
            finally:
                docker("buildx", "uninstall")
                docker("buildx", "rm", "far")
    assert ["Setting up hello" in log for log in logs] == [True, False]
    run_kiln("verify", f"{repo}:far-latest")


def test_a_teams_program_reaches_a_server_that_has_no_network(small_build):
    check_relay(small_build[1]["id"])
