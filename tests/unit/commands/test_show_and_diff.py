import json
import os
from pathlib import Path

import jsonschema
import pytest

from support.devices import CHECKOUT
from vllm_kiln._util.user_files import tomllib

TEAM = """
    extends = "cpu"
    env = { TZ = "Asia/Tokyo", "QUOTED" = 'say "hi"' }
    labels."com.example.team" = "search"
    python.forbidden = ["boto3"]
    vllm.remove_patches = ["kv-transfer-abort"]
    smoke.checks = [{ name = "a", prompt = "b", contains = "c" }]
"""


def test_show_names_the_file_that_set_each_value(kiln, images):
    own, parent = images.add("team", TEAM) / "device.toml", CHECKOUT / "images/cpu/device.toml"
    shown = json.loads(kiln("show", "--images", images, "--device=team", "--json").out)
    files = {(it["key"], str(it["value"])): it["file"] for it in shown["values"]}
    assert files["env.TZ", "Asia/Tokyo"] == files["python.forbidden", "boto3"] == str(own)
    assert files["python.forbidden", "triton"] == files["serve.portable", "True"] == str(parent)
    assert files["serve.user", "10001:10001"] == "default"
    assert ("vllm.patches", "kv-transfer-abort") not in files
    assert tomllib.loads(kiln("show", "--images", images, "--device=team").out) == shown["spec"]


def test_the_schema_takes_every_device_that_we_ship_and_refuses_a_mistake(kiln):
    validator = jsonschema.Draft202012Validator(json.loads(kiln("show", "--schema").out))
    for file in (
        path for folder in ("images", "examples") for path in (CHECKOUT / folder).rglob("device.toml")
    ):
        validator.validate(json.loads(json.dumps(tomllib.loads(file.read_text()), default=str)))
    for mistake in ({"pyhton": {}}, {"serve": {"args": "--x"}}, {"smoke": {"checks": [{"prompt": "x"}]}}):
        assert not validator.is_valid(mistake)


def test_kiln_toml_names_the_folder_and_the_flag_replaces_it(kiln, images, tmp_path):
    images.add("team", 'extends = "cpu"')
    settings = Path(os.environ["KILN_CONFIG"])
    settings.write_text(f'images = "{os.path.relpath(images.path, settings.parent)}"')
    assert kiln("list").out.splitlines()[1].split()[:4] == [
        "team",
        images.load("team").spec.vllm.version,
        "not",
        "built",
    ]
    (tmp_path / "empty").mkdir()
    assert "team" not in kiln("list", "--images", tmp_path / "empty").out


def test_diff_of_two_devices_needs_no_engine(kiln, images):
    images.add("team", TEAM.replace('python.forbidden = ["boto3"]', 'serve.args = ["--seed", "1"]'))
    found = json.loads(kiln("diff", "--images", images, "cpu", "team", "--json").out)
    assert [(it["name"], it["b"]) for it in found["patches"]] == [("kv-transfer-abort", None)]
    assert {it["name"]: it["b"] for it in found["variables"]} == {"TZ": "Asia/Tokyo", "QUOTED": 'say "hi"'}
    assert {"serve.args", "labels.com.example.team"} < {it["name"] for it in found["settings"]}
    assert found["base"] is None
    assert found["packages"] == []
    assert "do not differ" in kiln("diff", "cpu", "cpu").out


def test_diff_names_each_file_and_script_whose_text_differs(kiln, images):
    device = 'extends = "cpu"\nfiles."/opt/team/" = "chat.jinja"\nserve.start_scripts = ["start.sh"]'
    for name in ("one", "two"):
        images.add(name, device, {"chat.jinja": name, "start.sh": f"echo {name}"})
    found = json.loads(kiln("diff", "--images", images, "one", "two", "--json").out)
    assert [file["name"] for file in found["files"]] == ["/opt/kiln/start/start.sh", "/opt/team/chat.jinja"]
    assert found["settings"] == []


def test_diff_says_what_a_device_cannot_tell(kiln):
    (_, unknown) = kiln("diff", "cpu", "cpu").out.split("Not compared\n")
    assert "system packages" in unknown
    assert "the files that a build makes" in unknown


@pytest.mark.parametrize(
    ("other", "line"), [("cpu-native", "  ~ vllm "), ("cuda", "  + triton "), ("mlu370", "  ~ base ")]
)
def test_diff_of_built_in_devices(kiln, other, line):
    assert line in kiln("diff", "cpu", other, "--platform=amd64").out
