"""The error for a name that looks like a secret's prints a line that allows the name."""

import re

import pytest

pytestmark = pytest.mark.usefixtures("host")


@pytest.mark.parametrize(
    "setting",
    [
        'env.ROUTING_TOKEN = "blue-pool"',
        'serve.args = ["--routing-token", "blue-pool"]',
        """serve.args = ["--model-loader-extra-config", '{"routing_token": "blue-pool"}']""",
    ],
)
def test_the_printed_line_makes_the_device_load(kiln, images, setting):
    images.add("mine", f'extends = "cpu"\n{setting}')
    refusal = kiln("show", "--images", images, "--device=mine")
    assert refusal.code == 2

    (line,) = re.findall(r"not_secret = \[.*?\]", refusal.err)
    images.add("mine", f'extends = "cpu"\n{line}\n{setting}')
    assert kiln("show", "--images", images, "--device=mine").code == 0
