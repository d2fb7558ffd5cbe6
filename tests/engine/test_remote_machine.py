"""What the container that looks at a remote engine's host can see, on a real engine."""

import tempfile
from dataclasses import replace

import pytest

from support.site import this_site
from vllm_kiln.engine import machine
from vllm_kiln.engine.connecting import connect
from vllm_kiln.engine.containers import run_to_end
from vllm_kiln.host.hardware import Hardware
from vllm_kiln.host.machine import Machine


@pytest.fixture
def remote(monkeypatch):
    """This machine's engine, as the tool sees it from inside a CI job's container."""
    monkeypatch.setattr("socket.gethostname", lambda: "ci-job")
    return connect(this_site())


@pytest.fixture
def image(remote, first_build):
    return remote.find(first_build[1]["id"])


@pytest.fixture
def hardware(tmp_path):
    for name in ("nodes/card2", "nodes/card3", "driver/libcard.so", "driver/version"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("5.10.22")
    return Hardware(
        name="Card",
        card_nodes=[f"{tmp_path}/nodes/card{{n}}", "?/dev/absent{n}"],
        nodes=["/dev/null"],
        mounts=[f"{tmp_path}/driver", f"?{tmp_path}/absent"],
        groups=["root"],
        driver_version_file=f"{tmp_path}/driver/version",
    )


def test_it_learns_what_a_local_look_does(remote, image, hardware, tmp_path):
    seen = machine.machine_of(remote, image, hardware)
    assert isinstance(seen, machine.RemoteMachine)
    assert seen.cards(hardware) == [2, 3]
    assert seen.driver_version(hardware) == "5.10.22"
    assert seen.group_id("root") == "0"
    assert seen.status("/dev/null").st_mode == Machine().status("/dev/null").st_mode
    assert seen.has(f"{tmp_path}/driver")
    assert not seen.has(f"{tmp_path}/absent")
    assert seen.pci_ids() == Machine().pci_ids()
    assert seen.cpu_flags() == Machine().cpu_flags()


def test_the_image_sees_no_other_file_of_the_host(remote, image, hardware, tmp_path, monkeypatch):
    visible = []

    def list_files_too(engine, launch, seconds):
        listing = replace(launch, arguments=["-c", "find /host -type f"], user="0")
        visible.extend(run_to_end(engine, listing, seconds).stdout.split())
        return run_to_end(engine, launch, seconds)

    monkeypatch.setattr(machine, "run_to_end", list_files_too)
    with tempfile.NamedTemporaryFile(dir="/dev/shm"):
        machine.machine_of(remote, image, hardware)
    needed = [f"{tmp_path}/{name}" for name in ("nodes/card2", "nodes/card3", "driver/version")]
    needed += ["/etc/group", "/proc/cpuinfo", "/proc/meminfo"]
    assert sorted(visible) == sorted(f"/host{path}" for path in needed)
