"""Accelerator recipes, as far as they go with no card."""

import pytest

from support.devices import docker, run_python
from support.engine import build


def proved(images, device, *options):
    _, image = build(images, device, "--locked", "--timeout=1200", *options)
    assert image["evidence"] == "cpu"
    return image, {check["name"]: check["detail"] for check in image["checks"] if check["status"] == "passed"}


def test_mlu370_rehearsal_serves_unpaged_with_its_patch_applied(images):
    image, passed = proved(images, "mlu370", "--rehearse")
    assert (image["rehearsal"], image["dtype"]) == (True, "float16")
    assert image["image"].startswith("vllm-kiln/mlu370-rehearsal:")
    assert (
        docker("inspect", '--format={{index .Config.Labels "io.vllm-kiln.rehearsal"}}', image["id"]) == "true"
    )
    assert passed["patches"] == "mlu-engine-args applied in front-end, engine-core, worker"
    assert "a block of 2048" in " ".join(check["detail"] for check in image["checks"])
    assert "correctness" in passed


@pytest.mark.large
def test_vacc_rehearsal_serves_and_writes_bootinfos(images):
    image, passed = proved(images, "vacc", "--rehearse")
    assert "vacc-bootstrap applied in front-end, engine-core, worker" in passed["patches"]
    boot = "import vllm.plugins as p; p.load_general_plugins(); print(open('.bootinfos').read())"
    assert run_python(image["id"], boot).splitlines()[-1].startswith("[vccl]@@@")


@pytest.mark.large
def test_ascend_rehearsal_installs_the_real_vendor_wheels_and_serves(images):
    image, _ = proved(images, "ascend910b", "--rehearse")
    versions = "from importlib.metadata import version as v; print(v('torch-npu'), v('vllm-ascend'))"
    assert run_python(image["id"], versions) == "2.10.0.post4 0.23.0"


@pytest.mark.large
@pytest.mark.parametrize(
    "device",
    [
        "mlu590",
        "rocm",
        "cuda-official",
        "ascend-a3",
        "ascend310p",
        "xpu",
        "gaudi",
        "neuron",
        "metax",
        "hygon",
        "musa",
    ],
)
def test_every_other_rehearsal_serves(images, device):
    image, passed = proved(images, device, "--rehearse")
    assert (image["rehearsal"], "correctness" in passed) == (True, True)


@pytest.mark.large
def test_spyres_own_plugin_serves_in_its_cpu_mode(images):
    image, passed = proved(images, "spyre", "--rehearse")
    assert (
        passed["platform"]
        == "sendnn_inference.platform.SpyrePlatform in the front end, engine core and worker"
    )
    assert ("correctness" in passed, "its CPU mode" in image["simulated"][-1]) == (True, True)


@pytest.mark.large
def test_cuda_image_reaches_cpu_evidence_through_the_portable_kernels(images):
    image, _ = proved(images, "cuda")
    assert not image["rehearsal"]
    assert "KILN_PORTABLE" not in docker("inspect", "--format={{.Config.Env}}", image["id"])
    assert run_python(image["id"], "import torch; print(torch.version.cuda)").startswith("13.")
