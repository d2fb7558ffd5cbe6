import json

import pytest

from vllm_kiln.in_image.take_over_server import starts_the_server
from vllm_kiln.proving import service
from vllm_kiln.proving.patched_files import PatchRecord, judge_patched_files
from vllm_kiln.proving.questions import BadReplyError
from vllm_kiln.proving.verdicts import ProcessReport


class Answering:
    model_name = "served"

    def __init__(self, body, status=200):
        self.response = {"status": status, "body": body}

    def send(self, requests):
        return [self.response]


def chatting(finish_reason="stop", **message):
    return Answering(json.dumps({"choices": [{"message": message, "finish_reason": finish_reason}]}))


def calling(arguments, name="look_up"):
    return chatting(tool_calls=[{"function": {"name": name, "arguments": arguments}}])


@pytest.mark.parametrize(
    ("server", "logs_statistics", "status"),
    [
        (Answering('# HELP x\nvllm:prompt_tokens_total{model_name="a b"} 37.0\n'), True, "passed"),
        (Answering("python_info 1.0\n"), False, "passed"),
        (Answering("python_info 1.0\n"), True, "failed"),
        (Answering("Internal Server Error", 500), False, "failed"),
    ],
)
def test_metrics(server, logs_statistics, status):
    assert service.check_metrics(server, logs_statistics=logs_statistics).status == status


@pytest.mark.parametrize(
    ("server", "status"),
    [
        (chatting(content='{ "code": "qx7" }'), "passed"),
        (chatting("length", content='{"code":\n\n\n'), "passed"),
        (chatting("length", reasoning="Let me think"), "skipped"),
        (chatting(content='{"code":'), "failed"),
        (chatting("length", content=""), "failed"),
        (chatting(content="The capital of France is Paris."), "failed"),
    ],
)
def test_structured_output(server, status):
    assert service.check_structured_output(server).status == status


@pytest.mark.parametrize(
    ("server", "status"),
    [
        (calling('{"code": "qx7"}'), "passed"),
        (calling('{"code": "Paris"}'), "failed"),
        (calling('{"code": "qx7"}', "other"), "failed"),
        (chatting(content='<tool_call>{"name": "look_up"}</tool_call>'), "failed"),
    ],
)
def test_tool_calls(server, status):
    assert service.check_tool_calls(server, "hermes", chooses_by_itself=True).status == status


def test_a_refused_tool_call_counts_against_the_image():
    with pytest.raises(BadReplyError, match="HTTP 400") as raised:
        service.check_tool_calls(Answering("Invalid grammar", 400), "hermes", chooses_by_itself=True)
    assert not raised.value.inconclusive


@pytest.mark.parametrize(
    ("server", "status"),
    [
        (chatting(reasoning="Hm.", content="Paris."), "passed"),
        (chatting(content="<think>Hm.</think>Paris."), "failed"),
        (chatting(content=None), "failed"),
    ],
)
def test_reasoning(server, status):
    assert service.check_reasoning(server, "qwen3").status == status


LLAMA = "vllm.model_executor.models.llama"
BACKEND = "vllm.model_executor.models.transformers"


@pytest.mark.parametrize(
    ("imported", "architecture", "served_from", "status"),
    [
        ([LLAMA], "LlamaForCausalLM", LLAMA, "passed"),
        ([], "GPT2LMHeadModel", BACKEND, "skipped"),
        ([], "LlamaForCausalLM", BACKEND, "failed"),
        ([LLAMA], "LlamaForCausalLM", BACKEND, "failed"),
    ],
)
def test_a_patched_model_file(imported, architecture, served_from, status):
    files = {
        "vllm/model_executor/models/llama.py": "digest",
        "vllm/deleted.py": None,
        "vllm/data.json": "digest",
    }
    record = PatchRecord(
        patches=[{"id": "mine", "status": "applied", "folder": "/site/vllm", "files": files}]
    )
    model = {"architectures": [architecture], "served_by": "A", "modules": [served_from]}
    worker = ProcessReport(pid=1, roles=["worker"], imported=imported, model=model)
    sources = {"/site/vllm/model_executor/models/llama.py": b"class LlamaForCausalLM(Module):"}
    assert judge_patched_files(record.python_files, [worker], sources.get).status == status


@pytest.mark.parametrize(
    ("command", "is_server"),
    [
        ("python /opt/bin/vllm serve", True),
        ("python -u -m vllm.entrypoints.openai.api_server", True),
        ("python /opt/bin/vllm --version", False),
        ("python -c import_vllm", False),
    ],
)
def test_only_the_server_of_a_foreign_entrypoint_is_taken_over(command, is_server):
    assert starts_the_server(command.split()) == is_server
