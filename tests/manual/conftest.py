import shlex
import uuid

import pytest

from support.manual import MODEL, remove_all_of
from support.ports import free_port
from support.site import this_site
from vllm_kiln.devices.catalog import Catalog
from vllm_kiln.downloads.models import fetch_model


@pytest.fixture
def device():
    """A name of the test's own, so that it removes nothing that a reader made on this engine."""
    name = f"team-{uuid.uuid4().hex[:8]}"
    yield name
    remove_all_of(name)


@pytest.fixture
def local_server():
    """Substitutions with which a server takes a free port, and its container downloads nothing."""
    folder = fetch_model(Catalog().load("cpu").spec.smoke.model, this_site()).folder
    return {
        "8000": str(free_port()),
        f"--model {MODEL}": f"--model {shlex.quote(str(folder))}",
        f'"model": "{MODEL}"': f'"model": "{folder.name}"',
    }
