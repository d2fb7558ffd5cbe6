"""Run a folder of `tests/in_image` with the vLLM and torch of a real image."""

import importlib.util
from pathlib import Path

from support.devices import CHECKOUT, docker


def pytest_packages():
    """pytest is pure Python, so this environment's copy serves any other."""
    for name in ("pytest", "_pytest", "pluggy", "iniconfig", "py"):
        origin = Path(importlib.util.find_spec(name).origin)
        yield origin.parent if origin.name == "__init__.py" else origin


def run_tests_in(image, folder, *docker_options):
    mounts = [f"--volume={CHECKOUT / 'tests/in_image' / folder}:/tests:ro"]
    mounts += [f"--volume={source}:/pytest/{source.name}:ro" for source in pytest_packages()]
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
