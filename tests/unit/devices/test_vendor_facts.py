"""What the vendors' own sources say, as the built-in devices must act on it."""

import os
import subprocess

import pytest
import yaml

from support.printed_forms import no_keys, printed, values
from vllm_kiln.devices.catalog import Catalog
from vllm_kiln.host.machine import Machine
from vllm_kiln.planning.base_python import base_environment_script

__all__ = ["no_keys", "printed"]  # Fixtures.
pytestmark = pytest.mark.usefixtures("host")
ASCEND = ["ascend910b", "ascend910b-toolkit", "ascend-a3", "ascend310p"]
NPU_SMI = ["/usr/local/bin/npu-smi", "/usr/local/sbin/npu-smi"]


def pod(text):
    return next(yaml.safe_load_all(text))["spec"]["template"]["spec"]


@pytest.mark.parametrize("device", ["mlu370", "mlu590"])
def test_a_pod_asks_for_cambricons_card_by_its_model(printed, images, device):
    (container,) = pod(printed("k8s", device))["containers"]
    assert container["resources"]["limits"] == {f"cambricon.com/{device}": 1}
    images.add(device, f'extends = "{device}"\nhardware.kubernetes_resource = "cambricon.com/mlu"')
    (own,) = pod(printed("k8s", device, "--images", images))["containers"]
    assert own == container | {"resources": container["resources"] | {"limits": {"cambricon.com/mlu": 1}}}


@pytest.mark.parametrize("present", [NPU_SMI[:1], NPU_SMI[1:], NPU_SMI, []])
def test_npu_smi_is_mounted_from_where_the_host_has_it(kiln, printed, host, present):
    host.install("ascend910b", "19e5:d802")
    for path in present:
        host.add(path)
    mounts = values(printed("docker", "ascend910b"), "--mount")
    assert [mount for mount in mounts if "npu-smi" in mount] == [
        f"type=bind,source={path},target={path},readonly" for path in present
    ]
    (service,) = yaml.safe_load(printed("compose", "ascend910b"))["services"].values()
    assert [bind["source"] for bind in service["volumes"] if "npu-smi" in str(bind)] == present
    assert "lacks" not in kiln("serve", "--device=ascend910b", "--model=a/b", "--print=docker").err
    # A node that lacks a hostPath would get a folder of that name.
    assert "npu-smi" not in printed("k8s", "ascend910b")


@pytest.mark.parametrize("device", ASCEND)
def test_ascend_loads_the_scripts_of_huaweis_entrypoint_in_order(tmp_path, device):
    parts = ["ascend-toolkit", "cann-9.1.0/share/info/ascendnpu-ir/bin", "nnal/atb"]
    for part in parts:
        (tmp_path / part).mkdir(parents=True)
        (tmp_path / part / "set_env.sh").write_text(f'LOADED="$LOADED {part}"')
    script = base_environment_script(Catalog().load(device).spec.base)
    script = script.replace("/usr/local/Ascend", str(tmp_path)) + "echo $LOADED"
    assert subprocess.check_output(["bash", "-c", script], text=True).split() == parts


@pytest.mark.parametrize(
    ("installed", "added"), [(["clang-15", "clang++-15"], ["clang", "clang++"]), ([], [])]
)
def test_the_toolkit_gives_clang_15_its_plain_names(tmp_path, installed, added):
    (script,) = (step.script for step in Catalog().load("ascend910b-toolkit").spec.steps if step.script)
    programs = tmp_path / "bin"
    programs.mkdir()
    (programs / "ln").symlink_to("/bin/ln")
    for name in installed:
        (programs / name).touch(0o755)
    subprocess.run(["/bin/bash", script], env={"PATH": str(programs)}, check=True)
    assert sorted(os.listdir(programs)) == sorted(["ln", *installed, *added])
    assert all((programs / name).samefile(programs / f"{name}-15") for name in added)


@pytest.mark.parametrize(
    ("pci_id", "fitting"), [("1002:150e", ["rocm"]), ("1002:1586", ["rocm"]), ("1002:15bf", [])]
)
def test_rocm_fits_only_the_integrated_gpus_that_its_base_is_built_for(host, pci_id, fitting):
    host.add_chip(pci_id, kind="0x038000")
    assert Catalog().fitting(Machine(host.root)) == fitting


def test_both_cuda_devices_reach_a_gpu_in_the_same_way():
    assert Catalog().load("cuda-official").spec.hardware == Catalog().load("cuda").spec.hardware


def test_cuda_finds_a_mounted_driver_and_compiles_no_sampler():
    variables = Catalog().load("cuda").spec.env
    assert "/usr/local/nvidia/lib64" in variables["LD_LIBRARY_PATH"].split(":")
    assert variables["VLLM_USE_FLASHINFER_SAMPLER"] == "0"
