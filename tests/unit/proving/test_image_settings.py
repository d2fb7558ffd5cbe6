import pytest

from vllm_kiln.proving.auditing import check_settings

SPEC = {"serve": {"portable": True, "user": "10001:10001"}, "env": {"OPTIONS": "a=b", "EMPTY": ""}}
VARIABLES = ["PATH=/bin", "HOME=/home/kiln", "KILN_PORTABLE=1", "OPTIONS=a=b", "EMPTY="]
ENTRYPOINT = ["python", "-m", "vllm_kiln_plugin.entrypoint"]
CONFIG = {"Env": VARIABLES, "User": "10001:10001", "Entrypoint": ["tini", "--", *ENTRYPOINT]}


def test_an_image_that_is_as_declared_passes():
    assert check_settings(SPEC, CONFIG).status == "passed"
    own_home = {"Env": ["HOME=/data"], "Entrypoint": ENTRYPOINT}
    spec = {"serve": {"user": "10001:10001"}, "env": {"HOME": "/data"}}
    assert check_settings(spec, CONFIG | own_home).status == "passed"


@pytest.mark.parametrize(
    ("change", "detail"),
    [
        ({"Env": VARIABLES[:-1]}, "EMPTY should be '', but is not set"),
        ({"Env": [*VARIABLES, "OPTIONS=hunter2"]}, "OPTIONS should be 'a=b', but has another value"),
        ({"Env": None}, "HOME should be '/home/kiln', but is not set; KILN_PORTABLE"),
        ({"User": ""}, "the user is root, but serve.user is 10001:10001"),
        ({"User": "10001:0"}, "the user is 10001:0"),
        ({"Entrypoint": ["/bin/sh"]}, "the entrypoint runs /bin/sh"),
        ({"Entrypoint": None}, "the entrypoint runs nothing"),
    ],
)
def test_each_difference_is_named(change, detail):
    check = check_settings(SPEC, CONFIG | change)
    assert check.status == "failed"
    assert detail in check.detail
    assert "hunter2" not in check.detail
