import json

BOTH = 'extends = "ascend910b"\npublish.platforms = ["amd64", "aarch64"]\n'


def test_entries_name_runners_levels_and_candidates(kiln, images):
    images.add("npu", BOTH)
    images.add("own", BOTH + 'ci = { runner = ["big-{arch}"], card_runner = ["lab"], disk = "55GB" }')
    output = kiln("matrix", "--images", images, "--device=cpu,mlu370,npu,own").out
    cpu, mlu, npu, own = json.loads(output)["include"]
    assert output.count("\n") == 1
    assert (cpu["level"], cpu["runner"], cpu["builds"][0]["card_runner"]) == ("cpu", ["ubuntu-24.04"], [])
    assert (mlu["level"], mlu["runner"], mlu["redistributable"]) == (
        "device",
        ["self-hosted", "mlu370-builder"],
        False,
    )
    arm = npu["builds"][1]
    assert (arm["runner"], arm["card_runner"]) == (["ubuntu-24.04-arm"], ["self-hosted", "npu", "arm64"])
    assert npu["candidates"].split()[1] == f"npu-0.23.0-candidate.arm64.{arm['inputs'][:12]}"
    assert (own["builds"][1]["runner"], own["builds"][1]["card_runner"]) == (["big-arm64"], ["lab"])
    assert [entry["disk_gb"] for entry in (cpu, npu, own)] == [12, 30, 55]


def test_a_disk_size_needs_its_unit(kiln, images):
    images.add("vague", 'extends = "cpu"\nci.disk = "30"')
    outcome = kiln("matrix", "--images", images, "--device=vague")
    assert (outcome.code, 'such as "30 GB"' in outcome.err) == (2, True)
