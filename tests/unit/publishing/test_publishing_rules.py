"""What publishing decides with no engine and no registry."""

import random

import pytest

from vllm_kiln.errors import UsageError
from vllm_kiln.publishing.tags import Tags
from vllm_kiln.registry.references import TAG

REPO = "127.0.0.1:9/team/vllm"


def test_no_two_targets_share_a_tag():
    chance = random.Random(5)
    owners = {}
    for _ in range(2000):
        device = "-".join(
            chance.choices(["cpu", "0.1", "r1", "latest", "candidate.amd64"], k=chance.randint(1, 3))
        )
        version = chance.choice(["0.1", "0.1.post1", "0.1+cpu", "0.1+r1", "0.1+cpu.r1", "1"])
        names = Tags(device, version)
        for tag in (names.series, names.release(1), names.candidate("linux/amd64", "0" * 64)):
            assert TAG.fullmatch(tag)
            assert owners.setdefault(tag, (device, version)) == (device, version)
        assert owners.setdefault(names.latest, device) == device


@pytest.mark.parametrize("version", ["0.11/0", "1!2.0", f"0.11.0+{'x' * 100}"])
def test_a_version_that_makes_no_tag_is_refused_before_building(kiln, images, version):
    with pytest.raises(UsageError, match="no valid tag"):
        Tags("cpu", version)
    images.add("odd", f'extends = "cpu"\nvllm.version = "{version}"')
    assert kiln("--images", images, "--device=odd", "--push", REPO).code == 2


@pytest.mark.parametrize(
    ("words", "code", "said"),
    [
        (["--device=cpu", "--push", f"{REPO}:v1"], 2, "the repository alone"),
        (["--device=cpu", "--push", f"https://me:hunter22@{REPO}"], 2, "no scheme"),
        (["--device=cpu", "--push", f"me:ab/hunter22@{REPO}"], 2, "docker login"),
        (["verify", f"me:hunter22/x#y@{REPO}:v1"], 2, "docker login"),
        (["promote", f"me:p@ss/hunter22@{REPO}@sha256:{'0' * 64}"], 2, "docker login"),
        (["promote", f"{REPO}:v1", "--waive", " "], 2, "say why"),
        (["--device=cpu", "--push", "127.0.0.1:9/Team"], 2, "lower-case"),
        (["--device=cpu", "--push", ""], 2, "names no repository"),
        (["--device=cpu", "--push", REPO, "--username=me"], 2, "go together"),
        (["--device=cpu", "--accept-evidence=static"], 2, "Add --push"),
        (["--device=cpu", "--builder=far", "--engine=classic"], 2, "need BuildKit"),
        (["--device=mlu370", "--rehearse", "--push", REPO, "--accept-evidence=cpu"], 6, "rehearsal"),
        (["--device=mlu590", "--push", REPO], 6, "--allow-redistribution"),
        (["promote", REPO], 2, "@DIGEST"),
        (["promote", f"{REPO}@sha256:abc"], 2, "64 hex"),
        (["verify", "absent.tar"], 2, "is no file"),
        (["verify", __file__], 6, "no archive that `export` wrote"),
        (["verify", f"{REPO}:v1", "--key="], 2, "none may be empty"),
    ],
)
def test_refusals_come_before_any_work(kiln, words, code, said):
    outcome = kiln(*words)
    assert outcome.code == code
    assert said in outcome.err
    assert "hunter22" not in outcome.err
