"""A team's own models, which have no known answers."""

import shutil
import subprocess

import openai
import pytest

from support.containers import healthy
from support.devices import docker
from support.engine import build
from support.site import this_site
from vllm_kiln.engine.os_image import unpack_debian_packages

pytestmark = [pytest.mark.large, pytest.mark.usefixtures("cpu_image")]


def spoken(text, folder):
    unpack_debian_packages(["flite", "libflite1"], root := folder / "flite", "", this_site())
    libraries = {"LD_LIBRARY_PATH": str(next(root.glob("usr/lib/*-linux-gnu")))}
    command = [root / "usr/bin/flite", "-voice", "slt", "-t", text, "-o", folder / "spoken.wav"]
    subprocess.run(command, env=libraries, check=True)
    return folder / "spoken.wav"


def details(image):
    return {check["name"]: (check["status"], check["detail"]) for check in image["checks"]}


def test_with_the_audio_extra_whisper_transcribes(images, tmp_path):
    images.add(
        "speech", 'extends = "cpu"\npython.packages = ["vllm[audio]"]\nserve.model = "openai/whisper-tiny"'
    )
    _, image = build(images, "speech", "--", "--dtype", "float32")
    assert (image["evidence"], image["model"]) == ("cpu", "openai/whisper-tiny")
    assert details(image)["chat"] == ("skipped", "openai/whisper-tiny does not continue a text")
    with healthy("--publish=127.0.0.1::8000", image["image"]) as server:
        client = openai.OpenAI(base_url=f"http://{docker('port', server, '8000')}/v1", api_key="none")
        speech = spoken("The capital of France is Paris.", tmp_path)
        answer = client.audio.transcriptions.create(model="openai/whisper-tiny", file=speech, language="en")
    assert "capital of france is paris" in answer.text.lower()


def test_a_reasoning_model_is_tested_with_its_parser_and_the_pinned_model_without(
    images, smoke_model, tmp_path
):
    """The parser refuses to start on a tokenizer that lacks its two markers, as the pinned model's does."""
    folder = shutil.copytree(smoke_model.folder, tmp_path / "thinker")
    for file in folder.glob("*.json"):
        file.write_text(
            file.read_text().replace("<jupyter_start>", "<think>").replace("<jupyter_text>", "</think>")
        )
    images.add("thinker", 'extends = "cpu"\nserve.args = ["--reasoning-parser", "qwen3"]')
    _, image = build(images, "thinker", "--model", folder, "--", "--dtype", "float32")
    found = details(image)
    assert found["reasoning"][0] == "passed"
    assert found["known-answers"][0] == "passed"
    assert {witness["model"] for witness in image["witnesses"]} == {"thinker", smoke_model.name}


def test_a_model_that_is_too_large_for_the_reference_is_served_and_said_to_be_uncompared(images, tmp_path):
    (tmp_path / "proc").mkdir()
    (tmp_path / "proc/meminfo").write_text("MemAvailable: 300000 kB\n")
    images.add("large", 'extends = "cpu"\nserve.model = "distilbert/distilgpt2"')
    output, image = build(images, "large", "--", "--dtype", "float32", env={"KILN_HOST_ROOT": str(tmp_path)})
    found = details(image)
    assert (image["evidence"], image["compared_model"]) == ("cpu", "HuggingFaceTB/SmolLM2-135M-Instruct")
    assert (found["chat"][0], found["model-correctness"][0], found["correctness"][0]) == (
        "passed",
        "skipped",
        "passed",
    )
    assert "the reference would need 0.4 GB of memory" in found["model-correctness"][1]
    assert found["known-answers"][0] == "passed"
    assert "and not those of distilbert/distilgpt2" in output
