import http.client
import json
import re
import shutil
import sys
from contextlib import closing

import openai
import pytest

from support.containers import healthy, inspect, logs_of
from support.devices import CHECKOUT, CPU_VLLM, docker, run_kiln, run_python
from support.in_image import run_tests_in
from support.site import this_site
from vllm_kiln.devices.catalog import Catalog
from vllm_kiln.patching.flags import Option, declared_flags, mistake_in_name
from vllm_kiln.patching.releases import Releases

KEY = "open-sesame-42"


def test_main_job_proves_the_image_and_shows_the_answer(cpu_build):
    output, image = cpu_build
    assert image["evidence"] == "cpu"
    others = {check["name"]: check["status"] for check in image["checks"] if check["status"] != "passed"}
    # Its one runtime patch is for another torch, and it adds no vLLM plugin.
    assert others == {"runtime-patches": "skipped", "added-plugins": "skipped"}
    assert "Paris" in output
    assert [witness["witness"] for witness in image["witnesses"]] == [
        "known-answers",
        "tokenizer",
        "transformers",
    ]
    assert image["witnesses"][0]["dtypes"] == ["bfloat16", "float32"]
    assert "built-in patches for other versions: cpu-slot-mapping" in output
    assert re.search(rf"docker run .* {re.escape(image['image'])} ", output)
    assert image["size"] < 1.6e9


def test_image_is_labelled_and_holds_no_cuda_or_caches(cpu_image):
    labels = inspect(cpu_image, "Config.Labels")
    assert {
        f"org.opencontainers.image.{key}" for key in ("title", "version", "created", "base.digest")
    } < set(labels)
    names = run_python(
        cpu_image, "from importlib.metadata import distributions as d; print(*(x.name for x in d()))"
    )
    assert "torch" in names.split()
    assert not re.search(r"nvidia|cuda|triton", names)
    search = "find / -xdev ( -name *.whl -o -name *.conda -o -path /root/.cache ) -not -path */_bundled/*"
    assert docker("run", "--rm", "--user=0", "--entrypoint=", cpu_image, *search.split()) == ""


AFTER_TRIMMING = """
import os, cv2, numba, numpy.testing, pycountry, transformers
from importlib.util import find_spec
from transformers.models.auto import configuration_auto as usual
from transformers.models.phi3 import modeling_phi3 as rare
from vllm.model_executor.models import interfaces as shared, gpt2 as own
numpy.testing.assert_equal(numba.njit(lambda x: x * 2)(21), 42)
assert cv2.imencode(".png", numpy.zeros((2, 2), "uint8"))[0] and pycountry.languages.get(alpha_2="fr")
assert transformers.AutoConfig.for_model("phi3").model_type == "phi3" and find_spec("numba.tests") is None
print(*(os.path.exists(module.__cached__) for module in (rare, usual, own, shared)))
"""


@pytest.mark.large
def test_another_folder_cache_umask_and_time_give_the_same_image(tmp_path):
    checkout = shutil.copytree(CHECKOUT, tmp_path / "checkout", ignore=shutil.ignore_patterns(".venv*"))
    ids = []
    for folder, umask in ((CHECKOUT, 0o022), (checkout, 0o077)):
        there = {"cwd": folder, "umask": umask, "env": {"KILN_CACHE_DIR": str(tmp_path / f"cache-{umask}")}}
        words = ("--device=cpu", "--no-cache", "--no-smoke", "--report", report := tmp_path / "report.json")
        run_kiln(*words, command=[sys.executable, "-m", "vllm_kiln"], **there)
        ids.append(json.loads(report.read_text())["images"][0]["id"])
    assert ids[0] == ids[1], run_kiln("diff", *ids)


def test_trimmed_packages_still_work(cpu_image):
    assert run_python(cpu_image, AFTER_TRIMMING).splitlines()[-1] == "False True False True"


def test_portable_kernels_match_their_dense_references(cpu_image):
    assert "passed" in run_tests_in(cpu_image, "portable")


@pytest.fixture
def mounts(smoke_model):
    return [f"--volume={file.resolve()}:/model/{file.name}:ro" for file in smoke_model.folder.iterdir()]


@pytest.fixture
def hardened_server(cpu_image, mounts):
    """The image with no flag but its model, under every restriction that a cluster might add."""
    restrictions = ["--user=54321:54321", "--read-only", "--tmpfs=/tmp", "--memory=6g", "--cap-drop=ALL"]
    variables = ["--env=http_proxy=http://127.0.0.1:9", "--env=VLLM_PORT=tcp://127.0.0.1:9"]
    variables += [f"--env=VLLM_API_KEY={KEY}", "--env=KILN_REQUIRE_API_KEY=1"]
    with healthy(
        "--publish=127.0.0.1::8000", *restrictions, *variables, *mounts, cpu_image, "/model"
    ) as name:
        yield name


def ask(server, method, path, body=None, key=None):
    """http.client sends the path exactly as it is given."""
    headers = {"Content-Type": "application/json"}
    if key:
        headers["Authorization"] = f"Bearer {key}"
    with closing(http.client.HTTPConnection(docker("port", server, "8000"), timeout=120)) as connection:
        connection.request(method, path, body and json.dumps(body), headers)
        answer = connection.getresponse()
        return answer.status, answer.read()


def assert_that_the_key_closes(server):
    listed = json.loads(ask(server, "GET", "/openapi.json", key=KEY)[1])["paths"]
    assert {"/invocations", "/tokenize"} < set(listed)
    others = ["/metrics", "/docs", "/openapi.json", "//version", "/health/../version", "/metrics/../version"]
    answers = {
        (method, path): ask(server, method, path)[0]
        for path in (*listed, *others)
        for method in ("GET", "POST")
    }
    assert {request: status for request, status in answers.items() if status != 401} == {
        ("GET", "/health"): 200,
        ("GET", "/metrics"): 200,
        ("GET", "/ping"): 200,
        ("POST", "/ping"): 200,
    }
    body = {"model": "/model", "prompt": "The capital of France is", "max_tokens": 5, "temperature": 0}
    assert b"Paris" in ask(server, "POST", "/invocations", body, key=KEY)[1]


def test_plain_docker_run_serves_the_openai_client_and_stops_cleanly(hardened_server):
    client = openai.OpenAI(base_url=f"http://{docker('port', hardened_server, '8000')}/v1", api_key=KEY)
    question = {
        "model": "/model",
        "messages": [{"role": "user", "content": "What is the capital of France?"}],
    }
    answer = client.chat.completions.create(**question, temperature=0, max_tokens=16)
    assert "Paris" in answer.choices[0].message.content
    chunks = client.chat.completions.create(**question, temperature=0, max_tokens=16, stream=True)
    assert "Paris" in "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    assert_that_the_key_closes(hardened_server)

    assert 1 < float(re.search(r"KV cache: ([\d.]+) GiB", logs_of(hardened_server))[1]) <= 1.5
    assert docker("exec", hardened_server, "cat", "/proc/1/comm") == "tini"
    docker("stop", hardened_server)
    assert inspect(hardened_server, "State.ExitCode") == 0


def test_usage_reporting_is_off_for_the_python_api_too(cpu_image):
    code = "from vllm.usage.usage_lib import is_usage_stats_enabled; print(is_usage_stats_enabled())"
    output = docker("run", "--rm", "--network=none", "--entrypoint=python", cpu_image, "-c", code)
    assert output.splitlines()[-1] == "False"


def test_the_vllm_command_leads_to_the_entrypoint_and_time_is_local(cpu_image):
    script = "date +%z; vllm serve /absent 2>&1; echo $?"
    output = docker(
        "run", "--rm", "--network=none", "--env=TZ=Asia/Tokyo", "--entrypoint=sh", cpu_image, "-c", script
    )
    assert re.fullmatch(r"\+0900\nvllm-kiln: .* /absent does not exist.*\n2", output)


OFFLINE = ("--network=none", "--env=VLLM_HOST_IP=127.0.0.1")


@pytest.mark.large
def test_a_helm_charts_server_is_healthy_and_fails_when_its_engine_dies(cpu_image, mounts):
    command = ("--entrypoint=vllm", cpu_image, "serve", "/model", "--host", "::")
    with healthy(*OFFLINE, "--memory=4g", *mounts, *command) as name:
        assert "KV cache: 1.00 GiB" in logs_of(name)
        engine = "$(basename $(grep -l engine-core /tmp/vllm-kiln/processes/*) .json)"
        docker("exec", name, "sh", "-c", f"kill -9 {engine}")
        assert docker("wait", name) == "1"
        assert "its engine dies" in logs_of(name).splitlines()[-1]


@pytest.mark.large
def test_the_last_line_names_the_memory_limit_that_killed_the_server(cpu_image, mounts):
    limit = ("--memory=900m", "--memory-swap=900m", "--env=VLLM_NO_USAGE_STATS=1")
    name = docker(
        "run", "-d", *OFFLINE, *limit, *mounts, cpu_image, "/model", "--kv-cache-memory-bytes=500000000"
    )
    try:
        assert docker("wait", name) != "0"
        assert "limit is 900 MiB" in logs_of(name).splitlines()[-1]
    finally:
        docker("rm", "--force", name)


def test_no_flag_of_the_real_parser_is_taken_for_a_mistake(cpu_image):
    code = (
        "from vllm.entrypoints.common.cli_args import make_arg_parser\n"
        "from vllm.utils.argparse_utils import FlexibleArgumentParser\n"
        "print(*make_arg_parser(FlexibleArgumentParser())._option_string_actions)"
    )
    flags = run_python(cpu_image, code).splitlines()[-1].split()
    declared = declared_flags(Releases(this_site()).published("vllm", CPU_VLLM).folder)
    device = Catalog().load("cpu")
    assert len(flags) > 300
    assert [flag for flag in flags if mistake_in_name(Option((flag,)), declared, device)] == []
