"""What publishing decides with no engine and no registry."""

import json
import os
import random
import subprocess
from contextlib import nullcontext
from unittest.mock import Mock

import pytest

from support.records import record
from support.registry import run
from support.site import this_site
from vllm_kiln.building.manifest import Manifest
from vllm_kiln.ci.job_summary import evidence_table
from vllm_kiln.devices.catalog import Catalog
from vllm_kiln.engine import transfers as pushing
from vllm_kiln.engine.client import Engine
from vllm_kiln.errors import PublishError, UsageError
from vllm_kiln.evidence.records import Answer
from vllm_kiln.planning.layers import device_document
from vllm_kiln.publishing.archive import run_script
from vllm_kiln.publishing.tags import Tags
from vllm_kiln.registry.access import Login
from vllm_kiln.registry.references import TAG

REPO = "127.0.0.1:9/team/vllm"


def test_no_two_targets_share_a_tag():
    chance, owners = random.Random(5), {}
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
    assert (outcome.code, said in outcome.err, "hunter22" in outcome.err) == (code, True, False)


def test_an_answer_stays_text_in_the_job_summary():
    answer = Answer(prompt="", text="a | b\n# c <img src=x> [d](e) `f`")
    row = evidence_table([record("cpu", answer=answer)]).strip().splitlines()[2:]
    assert len(row) == 1
    assert r"| a \| b \# c \<img src=x\> \[d\](e) \`f\` |" in row[0]


def script_of(device, folder):
    (folder / "run.sh").write_text(
        run_script("vllm-kiln/x:1", Manifest.model_validate(device_document(device)))
    )
    return folder / "run.sh"


def started_with(script, *words, **variables):
    """The arguments that it gives `docker run`."""
    fake = script.with_name("docker")
    fake.write_text("#!/usr/bin/env python3\nimport json, sys\nprint(json.dumps(sys.argv[1:]))\n")
    fake.chmod(0o755)
    environment = {**os.environ, "PATH": f"{script.parent}:{os.environ['PATH']}", **variables}
    result = subprocess.run(["sh", script, *words], capture_output=True, text=True, env=environment)
    return json.loads(result.stdout) if result.returncode == 0 else result.stderr


def test_every_run_script_passes_shellcheck(tmp_path):
    for device in Catalog().select(["all"]):
        assert run("shellcheck", script_of(device, tmp_path)) == ""


def test_run_script_wires_the_customers_own_cards(images, tmp_path):
    nodes = tmp_path / "it's $dev"
    table = {
        "card_nodes": [f"{nodes}/card{{n}}", f"?{nodes}/extra{{n}}"],
        "mounts": [f"{nodes}/smi"],
        "nodes": [],
    }
    images.add(
        "card",
        'extends = "mlu370"\n[hardware]\n' + "".join(f"{k} = {json.dumps(v)}\n" for k, v in table.items()),
    )
    script, model = script_of(images.load("card"), tmp_path), tmp_path / "my model"
    model.mkdir()
    nodes.mkdir()
    for name in ("card2", "card3", "extra3", "smi"):
        (nodes / name).touch()
    assert f"no {nodes}/card0" in started_with(script, model)
    words = started_with(script, model, "--seed", "a b", CARDS="2,3")
    devices = {words[place + 1] for place, word in enumerate(words) if word == "--device"}
    assert devices == {f"{nodes}/{name}" for name in ("card2", "card3", "extra3")}
    assert {
        "MLU_VISIBLE_DEVICES=0,1",
        "--shm-size=64g",
        f"{nodes}/smi:{nodes}/smi:ro",
        "127.0.0.1:8000:8000",
    } < set(words)
    assert words[words.index("vllm-kiln/x:1") + 1 :] == [
        *("/model", "--served-model-name=my model", "--tensor-parallel-size", "2", "--seed", "a b")
    ]


@pytest.mark.parametrize(
    ("endings", "said"),
    [
        ([{"status": "Pushed"}] * 3, "without a digest"),
        ([{"error": "received unexpected HTTP status: 502"}] * 3, "502"),
        ([{"error": "denied: quota"}], "docker login"),
        ([{"error": "x509: certificate signed by unknown authority"}], "certs.d"),
        ([{"error": "EOF"}, {"status": f"t: digest: sha256:{'a' * 64} size: 1"}], ""),
    ],
)
def test_a_push_is_retried_and_succeeds_only_with_a_digest(monkeypatch, endings, said):
    """The engine reports these in the stream, under a status of 200."""
    api = Mock(**{"push.side_effect": [[ending] for ending in endings]})
    monkeypatch.setattr(Engine, "find", lambda *_: None)
    monkeypatch.setattr(pushing, "_PAUSES", (0, 0))
    with pytest.raises(PublishError, match=said) if said else nullcontext():
        assert (
            pushing.push_image(Engine(api, this_site()), Mock(), REPO, "t", Login()) == f"sha256:{'a' * 64}"
        )
    assert api.push.call_count == len(endings)
