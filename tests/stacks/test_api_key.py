import pytest

from support.stacks import run_tests

LARGE = [pytest.param(name, marks=pytest.mark.large) for name in ("v0_6", "v0_18", "v0_23", "cpu")]


@pytest.mark.parametrize("name", ["v0_11", *LARGE])
def test_a_key_closes_the_app_of_each_generation(name):
    run_tests(name, "api_key", env={"KILN_PORTABLE": "1"})
