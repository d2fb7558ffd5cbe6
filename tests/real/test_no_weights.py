"""Models with no weights, on the real cpu image."""

import json

import pytest

from support.devices import docker, run_kiln
from support.large_models import CONFIGS, HERMES_CALL, LLAMA_CALL, write_model
from vllm_kiln.proving import written_answers

TOOLS = ("--enable-auto-tool-choice", "--tool-call-parser")
# For each model: how its template writes a call, and the flags with which it is deployed.
DEPLOYED = {
    "llama-3.3-70b": (LLAMA_CALL, [*TOOLS, "llama3_json", "-tp", "4"]),
    "qwen2.5-72b-awq": (HERMES_CALL, [*TOOLS, "hermes"]),
    "qwen3-32b-fp8": (
        HERMES_CALL,
        [*TOOLS, "hermes", "--reasoning-parser", "qwen3", "--kv-cache-dtype", "fp8"],
    ),
    "qwen3-235b-a22b": (HERMES_CALL, [*TOOLS, "hermes", "--reasoning-parser", "deepseek_r1", "-tp", "8"]),
    "mixtral-8x22b": ("", [*TOOLS, "mistral"]),
    "gemma-2-27b": ("", [*TOOLS, "pythonic"]),
    "deepseek-v3": ("", [*TOOLS, "deepseek_v3", "--reasoning-parser", "deepseek_v3", "-tp", "8", "-ep"]),
    "glm-4.5": ("", [*TOOLS, "glm45", "--reasoning-parser", "glm45"]),
    "gpt-oss-120b": ("", [*TOOLS, "openai"]),
    "phi-4": ("", [*TOOLS, "phi4_mini_json"]),
    "qwen3-next-80b": ("", [*TOOLS, "qwen3_coder"]),
}
# vLLM writes gpt-oss's prompts with the vocabulary of its harmony package, so the folder must have the same.
HARMONY_TOKENIZER = """
import openai_harmony
from transformers.convert_slow_tokenizer import TikTokenConverter
encoding = openai_harmony.load_harmony_encoding(openai_harmony.HarmonyEncodingName.HARMONY_GPT_OSS)
ranks = {bytes(encoding._inner.decode_bytes([number])): number for number in range(199998)}
converter = TikTokenConverter(extra_special_tokens=[encoding.decode([number]) for number in range(199998, 200013)])
converter.load_tiktoken_bpe = lambda _: ranks
print(converter.converted().to_str())
"""
PARSE_EACH = """
import json, re, sys
from transformers import AutoTokenizer
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.parser import ParserManager
job = json.loads(sys.argv[1])
tokenizer = AutoTokenizer.from_pretrained("/model")
texts = " ".join([*job["calls"].values(), *job["thoughts"].values()])
tokenizer.add_tokens(re.findall(r"<[^<>= ]+>|\\[/?THINK]", texts))

def parse(text, tools, **names):
    request = ChatCompletionRequest(messages=[{"role": "user", "content": "?"}], tools=tools)
    kind = ParserManager.get_parser(enable_auto_tools=bool(tools), tokenizer=tokenizer, **names)
    parser = kind(tokenizer, request.tools, chat_template_kwargs={"thinking": not tools, "enable_thinking": not tools})
    ids = tokenizer.encode(text, add_special_tokens=False)
    return parser.parse(text, request, enable_auto_tools=bool(tools), model_output_token_ids=ids)

read = {"calls": {}, "thoughts": {}}
for name, text in job["calls"].items():
    try:
        calls = parse(text, [job["tool"]], tool_parser_name=name)[2] or []
        read["calls"][name] = [[call.name, json.loads(call.arguments)] for call in calls]
    except Exception as error:
        read["calls"][name] = repr(error)
for name, text in job["thoughts"].items():
    try:
        reasoning, content, _ = parse(text, None, reasoning_parser_name=name)
        read["thoughts"][name] = ["The sky is grey" in reasoning, content.strip()]
    except Exception as error:
        read["thoughts"][name] = repr(error)
print(json.dumps(read))
"""
# The shares of the chosen experts are swapped. The smoke test's own model has no experts, so it cannot see that.
WRONG_ROUTING = """
from vllm_kiln_plugin.import_hooks import when_imported

def spoil(experts):
    mix = experts.mix
    experts.mix = lambda *given: mix(*given[:-1], given[-1].flip(-1))

when_imported("vllm_kiln_plugin.portable.experts", spoil)
"""


@pytest.fixture(autouse=True)
def own_records(tmp_path, monkeypatch):
    """The failures that these tests cause must not block the image of the others."""
    monkeypatch.setenv("KILN_STATE_HOME", str(tmp_path / "state"))


@pytest.fixture
def folder_of(tmp_path, smoke_model):
    def write(name, call="", **changes):
        tokenizer = smoke_model.folder / "tokenizer.json"
        return write_model(tmp_path / name, CONFIGS[name] | changes, tokenizer, call=call)

    return write


def smoke(image, folder, flags=(), expect=0):
    """What it printed, its evidence, and the checks of the model by their kind."""
    report = folder.with_name("report.json")
    words = ["smoke", "--image", image, "--model", folder, "--no-weights", "--report", report]
    output = run_kiln(*words, "--", *flags, expect=expect)
    (evidence,) = json.loads(report.read_text())["images"]
    checks = {check["name"].split()[0]: check for check in evidence["checks"] if check.get("model")}
    return output, evidence, checks


def statuses(checks):
    return {kind: check["status"] for kind, check in checks.items()}


@pytest.mark.large
@pytest.mark.parametrize("name", DEPLOYED)
def test_an_architecture_that_people_deploy(cpu_image, folder_of, name):
    call, flags = DEPLOYED[name]
    folder = folder_of(name, call)
    if name.startswith("gpt-oss"):
        run = ["run", "--rm", "--pull=never", "--network=none", "--entrypoint=python", cpu_image]
        (folder / "tokenizer.json").write_text(docker(*run, "-c", HARMONY_TOKENIZER))
        settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|return|>"}
        (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    output, evidence, checks = smoke(cpu_image, folder, flags)
    print(output)

    expected = dict.fromkeys(("architecture", "flags", "prompts", "tool-calls", "miniature"), "passed")
    if "--reasoning-parser" in flags or name.startswith("gpt-oss"):
        expected["reasoning"] = "passed"
    if "quantization_config" in CONFIGS[name]:
        expected |= {"quantisation": "passed", "kernels": "skipped"}
    if name.startswith("qwen3-next"):  # The portable kernels have no linear attention.
        expected |= {"kernels": "skipped", "miniature": "skipped"}
    assert statuses(checks) == expected
    assert evidence["evidence"] == "static"
    assert f"the real weights of {name} never ran" in output


@pytest.mark.faults
def test_wrong_routing_fails_the_miniature_and_nothing_else(cpu_image, folder_of, tmp_path, request):
    run = ["--pull=never", "--network=none", "--entrypoint=python", cpu_image]
    site_packages = docker("run", "--rm", *run, "-c", "import site; print(site.getsitepackages()[0])")
    container = docker("create", "--pull=never", "--network=none", cpu_image)
    request.addfinalizer(lambda: docker("rm", container))
    (tmp_path / "sitecustomize.py").write_text(WRONG_ROUTING)
    docker("cp", tmp_path / "sitecustomize.py", f"{container}:{site_packages}/")
    image = docker("commit", container)
    request.addfinalizer(lambda: docker("rmi", image))

    folder = folder_of("qwen3-235b-a22b", HERMES_CALL)
    flags = [*TOOLS, "hermes", "--reasoning-parser", "qwen3"]
    output, _, checks = smoke(image, folder, flags, expect=5)
    print(output)

    right = dict.fromkeys(("architecture", "flags", "prompts", "tool-calls", "reasoning"), "passed")
    assert statuses(checks) == {**right, "miniature": "failed"}
    assert "log-probabilities differ" in checks["miniature"]["detail"]
    assert "This failure blocks the image" in output


@pytest.mark.faults
def test_an_unknown_architecture_fails_and_blocks_nothing(cpu_image, folder_of):
    folder = folder_of("phi-4", architectures=["NextYearForCausalLM"], model_type="next_year")
    output, _, _ = smoke(cpu_image, folder, expect=5)
    assert "does not know the architecture NextYearForCausalLM" in output
    assert "it blocks nothing" in output


@pytest.mark.large
@pytest.mark.parametrize(
    ("changes", "flags", "kind", "words"),
    [
        ({"quantization_config": {"quant_method": "fp3"}}, [], "quantisation", "know the quantisation fp3"),
        ({}, ["-tp", "3"], "flags", "divisible"),
        ({}, ["--max-model-len", "100000"], "flags", "max_model_len"),
        ({}, ["--no-such-thing"], "flags", "--no-such-thing"),
        ({}, [*TOOLS, "pythonic"], "tool-calls", "as the model's template writes it"),
    ],
)
def test_what_does_not_fit_the_model_is_named(cpu_image, folder_of, changes, flags, kind, words):
    output, _, checks = smoke(cpu_image, folder_of("phi-4", HERMES_CALL, **changes), flags, expect=5)
    print(output)
    assert [name for name, status in statuses(checks).items() if status == "failed"] == [kind]
    assert words in checks[kind]["detail"]


@pytest.mark.large
def test_a_build_tests_the_models_that_its_device_lists(images, folder_of, tmp_path, request):
    device = 'extends = "cpu"\nsmoke = { args = ["--dtype", "float32"], models = ["phi-4"] }'
    folder_of("phi-4").rename(images.add("lists-a-model", device) / "phi-4")
    report = tmp_path / "report.json"
    output = run_kiln("--images", images, "--device", "lists-a-model", "--report", report)
    print(output)
    (evidence,) = json.loads(report.read_text())["images"]
    request.addfinalizer(lambda: docker("rmi", evidence["image"], "vllm-kiln/lists-a-model:latest"))
    assert evidence["evidence"] == "cpu"
    assert {check["name"]: check["status"] for check in evidence["checks"]}["miniature (phi-4)"] == "passed"
    assert "the real weights of phi-4 never ran" in output


@pytest.mark.large
def test_each_written_format_is_read_by_the_parsers_that_the_table_names(cpu_image, folder_of):
    calls = {name: text for text, names in written_answers._TOOL_CALLS.items() for name in names}
    thinkers = [name for names in written_answers._REASONING.values() for name in names]
    job = {"calls": calls, "thoughts": {name: written_answers.reasoning_text(name) for name in thinkers}}
    # These read the token ids of gpt-oss, and its own test has them.
    del job["calls"]["openai"], job["thoughts"]["openai_gptoss"]
    job["tool"] = written_answers.WEATHER_TOOL
    run = ["run", "--rm", "--pull=never", "--network=none", f"--volume={folder_of('phi-4')}:/model:ro"]
    printed = docker(*run, "--entrypoint=python", cpu_image, "-c", PARSE_EACH, json.dumps(job))
    read = json.loads(printed.splitlines()[-1])

    assert read["calls"] == {name: [["get_weather", {"city": "Paris"}]] for name in job["calls"]}
    assert read["thoughts"] == {name: [True, written_answers.ANSWER] for name in job["thoughts"]}
