import json

import pytest

from vllm_kiln.engine.client import Image
from vllm_kiln.errors import BuildError
from vllm_kiln.hotfix import Released, hotfix_build
from vllm_kiln.locking.device_locks import lock_state
from vllm_kiln.platforms import parse_platform
from vllm_kiln.progress import Progress
from vllm_kiln.rendering.layer_files import device_document
from vllm_kiln.rendering.plan import plan_image
from vllm_kiln.site.settings import Site

AMD64 = parse_platform("amd64")


def test_only_the_users_own_new_variables_bar_a_hotfix(images):
    def hotfix(text):
        images.add("mine", f'extends = "cuda"\nenv.TZ = "UTC"\n{text}')
        device = images.load("mine")
        document = device_document(device)
        document["spec"]["env"] = {"TZ": "UTC"}
        image = Image("old", "sha256:1", 1, "linux/amd64", {}, ())
        released = Released(image, document, lock_state(device, AMD64).lock, None)
        return hotfix_build(plan_image(device, AMD64), released, None, Site(), Progress(), locked=True)

    recorded = json.loads(hotfix("").plan.layers[-1].files["hotfix/device.json"])
    assert recorded["spec"]["env"] == {"TZ": "UTC"}
    with pytest.raises(BuildError, match=r"in: env.MINE, env.VLLM_USE_DEEP_GEMM\."):
        hotfix('env.MINE = "1"\nenv.VLLM_USE_DEEP_GEMM = "1"')
