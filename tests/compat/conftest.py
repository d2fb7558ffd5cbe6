import shutil
from pathlib import Path

import pytest


@pytest.fixture(autouse=True)
def _no_engine(apart_from_this_machine):
    pass


@pytest.fixture
def samples(release, tmp_path):
    """A copy of the folder of the test's `release`."""
    return shutil.copytree(Path(__file__).with_name(release), tmp_path / "samples")
