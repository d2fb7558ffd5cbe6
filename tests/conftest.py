import os

import pytest

# No test may try an outside image registry, or let vLLM report usage.
os.environ.update(KILN_PULL="never", VLLM_NO_USAGE_STATS="1")
os.environ.pop("CI", None)


@pytest.fixture
def images(tmp_path):
    from support.devices import DeviceFolder

    return DeviceFolder(tmp_path / "images")
