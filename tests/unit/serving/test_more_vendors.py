"""What `doctor` and `serve` make of each vendor's cards, on a fake host tree."""

import pytest
import yaml

from support.fake_engine import FakeApi
from support.mirror import vllm_release
from support.printed_forms import no_keys, printed, values

__all__ = ["no_keys", "printed"]  # Fixtures.

CHIPS = {
    "spyre": "1014:06a7",
    "xpu": "8086:e211",
    "gaudi": "1da3:1060",
    "neuron": "1d0f:7364",
    "metax": "9999:0a01",
    "hygon": "1d94:6211",
    "musa": "1ed5:0327",
}
# With --cards 2,3: the container in Compose's words, and its variables.
GIVEN = {
    "spyre": ({"devices": ["/dev/vfio"]}, ["SPYRE_DEVICES=2,3"]),
    "xpu": ({"privileged": True, "ipc": "host"}, ["ZE_AFFINITY_MASK=2,3"]),
    "gaudi": ({"runtime": "habana", "cap_add": ["SYS_NICE"], "ipc": "host"}, ["HABANA_VISIBLE_DEVICES=2,3"]),
    "neuron": ({"devices": ["/dev/neuron2", "/dev/neuron3"], "cap_add": ["IPC_LOCK"]}, []),
    "metax": ({"privileged": True, "ipc": "host"}, ["CUDA_VISIBLE_DEVICES=2,3"]),
    "hygon": (
        {"devices": ["/dev/kfd", "/dev/mkfd", "/dev/dri"], "cap_add": ["SYS_PTRACE"], "ipc": "host"},
        ["HIP_VISIBLE_DEVICES=2,3"],
    ),
    "musa": (
        {"runtime": "mthreads", "ipc": "host"},
        ["MTHREADS_VISIBLE_DEVICES=2,3", "MUSA_VISIBLE_DEVICES=0,1"],
    ),
}
KEYS = ("devices", "runtime", "cap_add", "privileged", "ipc")


@pytest.fixture(params=CHIPS)
def device(request, host):
    host.install(request.param, CHIPS[request.param])
    return request.param


def test_doctor_finds_the_cards(kiln, device, site_mirror):
    site_mirror.publish(vllm_release("0.32.0"))
    output = kiln("doctor").out
    assert f"fit --device {device}." in output
    assert "can name 0,1,2,3" in output


def test_other_chips_of_those_vendors_are_no_cards(kiln, host, site_mirror):
    for chip in ("8086:46a6", "1d94:1450", "1d0f:7264", "1014:04da"):
        host.add_chip(chip)
    assert "No device names a PCI id" in kiln("doctor").out


@pytest.mark.parametrize(("runtimes", "is_missed"), [({"runc": {}}, True), ({"habana": {}}, False)])
def test_doctor_asks_the_engine_for_the_vendors_runtime(
    kiln, host, site_mirror, monkeypatch, runtimes, is_missed
):
    api = FakeApi().connected(monkeypatch)
    info = api.info() | {"Runtimes": runtimes}
    api.info = lambda: info
    assert ("no container runtime named habana" in kiln("doctor", "--device=gaudi").out) == is_missed


@pytest.mark.parametrize("engine", ["docker", "podman"])
def test_a_run_line_has_the_vendors_flags(kiln, device, engine):
    words = kiln("serve", "--device", device, "--model=a/b", "--cards=2,3", "--print", engine).out.split()
    found = {
        "devices": values(words, "--device"),
        "runtime": "".join(values(words, "--runtime")),
        "cap_add": values(words, "--cap-add"),
        "privileged": "--privileged" in words,
        "ipc": "host" * ("--ipc=host" in words),
    }
    variables = [variable for variable in values(words, "-e") if variable.endswith(("=2,3", "=0,1"))]
    assert words[0] == engine
    assert ({key: value for key, value in found.items() if value}, variables) == GIVEN[device]


def test_a_card_may_hold_several_workers(printed, kiln, host):
    host.install("neuron", CHIPS["neuron"])
    assert values(printed("docker", "neuron", "--", "-tp", "8"), "--device") == [
        "/dev/neuron0",
        "/dev/neuron1",
    ]
    assert (
        "Name 2 cards" in kiln("serve", "--device=neuron", "--model=a/b", "--cards=0", "--", "-tp", "5").err
    )


def test_compose_has_the_same(printed, device):
    (service,) = yaml.safe_load(printed("compose", device, "--cards=2,3"))["services"].values()
    service["devices"] = [node.partition(":")[0] for node in service.get("devices", ())]
    variables = [
        f"{name}={value}" for name, value in service["environment"].items() if value in ("2,3", "0,1")
    ]
    assert ({key: service[key] for key in KEYS if service.get(key)}, variables) == GIVEN[device]


def test_a_pod_has_the_capabilities_and_the_scheduler(printed, device):
    pod = next(yaml.safe_load_all(printed("k8s", device, "--cards=2,3")))["spec"]["template"]["spec"]
    rights = pod["containers"][0]["securityContext"]
    assert rights.get("capabilities", {}).get("add") == GIVEN[device][0].get("cap_add")
    assert pod.get("schedulerName") == {"spyre": "spyre-scheduler"}.get(device)
