import json

BOTH = 'extends = "ascend910b"\npublish.platforms = ["amd64", "aarch64"]\n'


def test_entries_name_runners_levels_and_candidates(kiln, images):
    images.add("npu", BOTH)
    images.add("own", BOTH + 'ci = { runner = ["big-{arch}"], card_runner = ["lab"], disk = "55GB" }')
    output = kiln("matrix", "--images", images, "--device=cpu,mlu370,npu,own").out
    cpu, mlu, npu, own = json.loads(output)["include"]
    assert output.count("\n") == 1
    assert cpu["level"] == "cpu"
    assert cpu["runner"] == ["ubuntu-24.04"]
    assert cpu["builds"][0]["card_runner"] == []
    assert mlu["level"] == "device"
    assert mlu["runner"] == ["self-hosted", "mlu370-builder"]
    assert not mlu["redistributable"]
    arm = npu["builds"][1]
    assert arm["runner"] == ["ubuntu-24.04-arm"]
    assert arm["card_runner"] == ["self-hosted", "npu", "arm64"]
    assert npu["candidates"].split()[1] == f"npu-0.23.0-candidate.arm64.{arm['inputs'][:12]}"
    assert own["builds"][1]["runner"] == ["big-arm64"]
    assert own["builds"][1]["card_runner"] == ["lab"]
    assert [entry["disk_gb"] for entry in (cpu, npu, own)] == [12, 30, 55]


def test_a_disk_size_needs_its_unit(kiln, images):
    images.add("vague", 'extends = "cpu"\nci.disk = "30"')
    outcome = kiln("matrix", "--images", images, "--device=vague")
    assert outcome.code == 2
    assert 'such as "30 GB"' in outcome.err
