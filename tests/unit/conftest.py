import pytest


@pytest.fixture(autouse=True)
def _no_engine(apart_from_this_machine):
    pass
