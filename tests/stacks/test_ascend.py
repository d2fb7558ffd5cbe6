import zipfile

from support.site import this_site
from support.stacks import run_tests
from vllm_kiln.downloads.packages import Packages
from vllm_kiln.downloads.store import LockedFile

WHEEL = LockedFile(
    name="vllm-ascend",
    version="0.23.0",
    file="vllm_ascend-0.23.0-cp311-cp311-manylinux_2_34_x86_64.whl",
    sha256="4f0d25d3b6d8ae85753b53d4bd8d910418865baf413fa779b87012ad1a4a3f87",
)


def test_the_cuda_aliases_on_the_real_vllm_ascend(tmp_path):
    Packages(this_site()).fetch([WHEEL])
    with zipfile.ZipFile(Packages(this_site()).path(WHEEL.sha256)) as wheel:
        # Without its entry points, vLLM does not pick a platform that needs a card.
        wheel.extractall(tmp_path, [name for name in wheel.namelist() if name.endswith((".py", "/METADATA"))])
    run_tests("v0_18", "ascend", env={"PYTHONPATH": str(tmp_path)})
