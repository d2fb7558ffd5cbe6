import json

import pytest

from support.devices import run_kiln
from support.site import this_site
from vllm_kiln import Kiln
from vllm_kiln.devices.catalog import Catalog
from vllm_kiln.downloads.models import fetch_model


@pytest.fixture(scope="session")
def cpu_build(tmp_path_factory):
    """The main job, as the README gives it: what it printed, and its evidence."""
    report = tmp_path_factory.mktemp("cpu") / "report.json"
    output = run_kiln("--device", "cpu", "--locked", "--report", report)
    return output, json.loads(report.read_text())["images"][0]


@pytest.fixture(scope="session")
def cpu_image(request):
    """The tests of faults bring their own smoke tests, so a run of only those does not wait for one more."""
    if all(item.get_closest_marker("faults") for item in request.session.items):
        return Kiln().build("cpu", locked=True, no_smoke=True).image
    return request.getfixturevalue("cpu_build")[1]["image"]


@pytest.fixture(scope="session")
def smoke_model():
    return fetch_model(Catalog().load("cpu").spec.smoke.model, this_site())
