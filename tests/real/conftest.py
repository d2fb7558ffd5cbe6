import json

import pytest

from support.devices import run_kiln
from support.site import this_site
from vllm_kiln.devices.catalog import Catalog
from vllm_kiln.downloads.models import fetch_model


@pytest.fixture(scope="session")
def cpu_build(tmp_path_factory):
    """The main job, as the README gives it: what it printed, and its evidence."""
    report = tmp_path_factory.mktemp("cpu") / "report.json"
    output = run_kiln("--device", "cpu", "--locked", "--report", report)
    return output, json.loads(report.read_text())["images"][0]


@pytest.fixture(scope="session")
def cpu_image(cpu_build):
    return cpu_build[1]["image"]


@pytest.fixture(scope="session")
def smoke_model():
    return fetch_model(Catalog().load("cpu").spec.smoke.model, this_site())
