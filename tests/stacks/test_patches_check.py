"""`patches check` on real releases, which it downloads."""

import json

import pytest

from vllm_kiln.cli.main import main

SCHEDULER = "kv-transfer-abort"
DEVICE = f"""
    extends = "cpu"
    vllm.patches = ["{SCHEDULER}", "mlu-engine-args"]
"""


@pytest.mark.parametrize(
    ("version", "slot_mapping", "scheduler_fits", "mlu_fits"),
    [
        ("0.6.4.post1", "missing", False, True),
        ("0.18.1", "missing", True, False),
        ("0.32.0", "ok", True, False),
        ("0.33.0", "upstream", True, False),
        ("0.35.0", "upstream", True, False),
    ],
)
def test_built_in_patches_across_releases(images, capsys, version, slot_mapping, scheduler_fits, mlu_fits):
    images.add("wide", DEVICE)
    code = main(
        ["patches", "check", "--images", str(images), "--device", "wide", "--vllm", version, "--json"]
    )
    output = capsys.readouterr()
    assert code == 0, output
    found = {patch["id"]: patch for patch in json.loads(output.out)["patches"]}
    assert found["cpu-slot-mapping"]["status"] == slot_mapping
    assert found["cpu-slot-mapping"]["in_range"] == (version == "0.32.0")
    for name, fits in ((SCHEDULER, scheduler_fits), ("mlu-engine-args", mlu_fits)):
        assert found[name]["in_range"] == fits
        assert (found[name]["status"] in ("ok", "changed")) == fits, found[name]
