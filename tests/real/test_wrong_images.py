"""Images that are wrong in ways that the reference cannot see. Each check must find its own fault among the others."""

import json
import shutil
from difflib import unified_diff

import pytest

from support.devices import docker, run_kiln, run_python

pytestmark = pytest.mark.faults
FLOAT32 = ("--", "--dtype", "float32")
DEVICE = """
extends = "cpu"
vllm.patches = ["no-scaling.patch", "dead-metrics.patch", "unused.patch"]
files."/opt/team/chat.jinja" = "chat.jinja"

[serve]
args = ["--chat-template", "/opt/team/chat.jinja", "--enable-auto-tool-choice", "--tool-call-parser", "hermes",
        "--structured-outputs-config", '{"backend": "guidance"}']
"""
TEMPLATE_WITH_A_TYPO = """{% for message in messages %}<|im_start|>{{ message.role }}
{{ message.contnet }}<|im_end|>
{% endfor %}<|im_start|>assistant
"""


def patch(image, path, old, new):
    text = run_python(
        image, f"import sysconfig; print(open(sysconfig.get_path('purelib') + '/{path}').read())"
    )
    assert old in text
    versions = [
        version.splitlines(keepends=True) for version in (f"{text}\n", f"{text}\n".replace(old, new, 1))
    ]
    return "".join(unified_diff(*versions, f"a/{path}", f"b/{path}"))


def failed_checks(report):
    (image,) = json.loads(report.read_text())["images"]
    return image, {check["name"]: check["detail"] for check in image["checks"] if check["status"] == "failed"}


def test_a_broken_service_fails_for_each_of_its_faults(cpu_image, images, tmp_path):
    files = {
        "chat.jinja": TEMPLATE_WITH_A_TYPO,
        "no-scaling.patch": patch(
            cpu_image, "vllm/model_executor/models/llama.py", "self.head_dim**-0.5", "0.0"
        ),
        "dead-metrics.patch": patch(
            cpu_image,
            "vllm/entrypoints/serve/instrumentator/metrics.py",
            "    registry = get_prometheus_registry()\n",
            "    registry = get_prometheus_registry()\n    registry.collect = None\n",
        ),
        "unused.patch": patch(cpu_image, "vllm/model_executor/models/gpt2.py", "self.head_dim**-0.5", "0.0"),
    }
    images.add("broken", DEVICE, files)
    report = tmp_path / "report.json"
    output = run_kiln("--images", images, "--device=broken", "--report", report, *FLOAT32, expect=5)
    image, failed = failed_checks(report)
    docker("rmi", "--force", image["id"])

    assert failed.keys() == {"prompts", "tool-calls", "metrics", "patched-files"}
    assert "the user asked 'What is the capital of France?'" in failed["prompts"]
    assert "HTTP 400" in failed["tool-calls"]
    assert "/metrics gave HTTP" in failed["metrics"]
    assert "no-scaling changes LlamaForCausalLM" in failed["patched-files"]
    assert "vllm/model_executor/models/gpt2.py" in image["patched_files_not_imported"]
    assert "patches: unused, dead-metrics, no-scaling" in output
    assert "The log ends" not in output


def test_a_tokenizer_that_transformers_misreads_fails(cpu_image, smoke_model, tmp_path, another_machine):
    """DeepSeek's distilled models have a byte-level tokenizer that calls itself Llama's."""
    folder = shutil.copytree(smoke_model.folder, tmp_path / "garbled")
    settings = folder / "tokenizer_config.json"
    settings.write_text(settings.read_text().replace('"GPT2Tokenizer"', '"LlamaTokenizerFast"'))
    report = tmp_path / "report.json"
    words = ("--image", cpu_image, "--model", folder, "--report", report, *FLOAT32)
    run_kiln(
        "smoke", *words, expect=5, env=another_machine
    )  # The failure must not block the image for other tests.
    _, failed = failed_checks(report)
    assert "is encoded and decoded to 'sevenblueships" in failed["prompts"]
