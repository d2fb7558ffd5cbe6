"""Small real images: Debian and conda's Python, with a stub in vLLM's place."""

import json
from contextlib import contextmanager

from support.devices import docker, run_kiln

FIXTURE_DEVICE = """
    base.conda = ["python 3.12.*", "setuptools", "tini"]
    vllm = { version = "0.32.0", local_version = "stub" }
    python.protected = ["setuptools"]
"""


def kiln_images():
    listed = docker("images", "--filter=label=io.vllm-kiln.layer", "--format={{.Repository}}:{{.Tag}}")
    return [name for name in listed.split() if "<none>" not in name]


@contextmanager
def removing_own_images():
    """Remove the kiln images that appear while the block runs."""
    before = set(kiln_images())
    try:
        yield
    finally:
        for name in kiln_images():
            if name not in before:
                docker("rmi", name, check=False)


def build(images, device, *options, expect=0, **run_options):
    """Return what the tool printed, and the image's entry in the report."""
    report = images.path / "report.json"
    report.unlink(missing_ok=True)
    words = ("--images", images, "--device", device, "--report", report, *options)
    output = run_kiln(*words, expect=expect, **run_options)
    return output, json.loads(report.read_text())["images"][0] if report.exists() else None
