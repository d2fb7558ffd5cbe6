"""Run a folder of `tests/in_image` with the vLLM and torch of a real image."""

import importlib.util
from pathlib import Path

from support.devices import CHECKOUT, docker

_PYTEST_PACKAGES = ("pytest", "_pytest", "pluggy", "iniconfig", "py")


def run_tests_in(image, folder, *docker_options):
    mounts = [f"--volume={CHECKOUT / 'tests/in_image' / folder}:/tests:ro"]
    for name in _PYTEST_PACKAGES:
        origin = Path(importlib.util.find_spec(name).origin)
        source = origin.parent if origin.name == "__init__.py" else origin
        mounts.append(f"--volume={source}:/pytest/{source.name}:ro")
    options = [
        "--rm",
        "--network=none",
        "--env=PYTHONPATH=/pytest",
        "--env=VLLM_NO_USAGE_STATS=1",
        *docker_options,
    ]
    pytest = ["-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", "/tests"]
    closing_line = docker("run", *options, *mounts, "--entrypoint=python", image, *pytest).splitlines()[-1]
    assert "skipped" not in closing_line
    return closing_line
