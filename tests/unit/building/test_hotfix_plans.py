import json

import pytest

from support.site import locker, this_site
from vllm_kiln._util.platforms import parse_platform
from vllm_kiln.building.hotfix import HotfixBase, hotfix_plan
from vllm_kiln.engine.client import Image
from vllm_kiln.errors import BuildError
from vllm_kiln.locking.lock_file import Lock
from vllm_kiln.planning.document import device_document
from vllm_kiln.planning.plan import plan_image

AMD64 = parse_platform("amd64")


def test_only_the_users_own_new_variables_bar_a_hotfix(images):
    def hotfix(text):
        images.add("mine", f'extends = "cuda"\nenv.TZ = "UTC"\n{text}')
        device = images.load("mine")
        document = device_document(device)
        document["spec"]["env"] = {"TZ": "UTC"}
        image = Image("old", "sha256:1", 1, "linux/amd64", {}, ())
        released = HotfixBase(image, document, locker(device).state().lock, None)
        return hotfix_plan(plan_image(device, AMD64), released, this_site(), locked=True)

    recorded = json.loads(hotfix("").layers[-1].files["device.json"])
    assert recorded["spec"]["env"] == {"TZ": "UTC"}
    with pytest.raises(BuildError, match=r"in: env.MINE, env.VLLM_USE_DEEP_GEMM\."):
        hotfix('env.MINE = "1"\nenv.VLLM_USE_DEEP_GEMM = "1"')


def test_a_release_from_before_a_built_in_script_and_mount_takes_a_hotfix(images):
    device = images.load("ascend910b-toolkit")
    document = device_document(device)
    del document["spec"]["steps"][-1], document["spec"]["hardware"]["mounts"][-1]
    lock = Lock(
        inputs=locker(device).state().inputs, base={"python": "3.12", "glibc": "2.35", "packages": {}}
    )
    released = HotfixBase(Image("old", "sha256:1", 1, "linux/amd64", {}, ()), document, lock, None)
    plan = hotfix_plan(plan_image(device, AMD64), released, this_site(), locked=True)
    recorded = json.loads(plan.layers[-1].files["device.json"])["spec"]
    assert (recorded["steps"], recorded["hardware"]["mounts"]) == (
        document["spec"]["steps"],
        device.spec.hardware.mounts,
    )
