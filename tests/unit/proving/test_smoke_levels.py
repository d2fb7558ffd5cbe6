"""Which level the smoke test reaches on which host. The host tree and the engine are fakes."""

import json
import tempfile
import threading
import time

import pytest
from docker import APIClient

from support.fake_engine import FakeApi
from support.mirror import tarball
from support.site import cache_folder
from vllm_kiln._util.plugin import flag_value
from vllm_kiln._util.progress import Progress
from vllm_kiln.devices.catalog import Catalog
from vllm_kiln.devices.variants import as_rehearsal
from vllm_kiln.downloads.models import Model
from vllm_kiln.engine.client import Engine, Image
from vllm_kiln.evidence.records import failed, passed
from vllm_kiln.host.wiring import lock_cards
from vllm_kiln.proving import companions, server_checks, verdicts
from vllm_kiln.proving import prove as proving
from vllm_kiln.proving.known_answers import known_answers
from vllm_kiln.proving.questions import Reply, Step
from vllm_kiln.proving.server import Server, ServerLostError
from vllm_kiln.proving.setup import SmokeSetup

NPU = "vllm_ascend.platform.NPUPlatform"
PINNED = known_answers().model


class FakeEngine(FakeApi):
    """Stands for the engine's API and for the server in it, and records what they were asked."""

    def __init__(self):
        self.created, self.jobs, self.replies, self.files = [], [], [], {}
        self.shared_error = 0.0  # The reference makes it too.
        self.model_name = "served"
        self.dtype, self.open_nodes = "float32", []
        self.platform, self.death, self.error = verdicts.CPU_PLATFORM, "", 0.0
        self.create_host_config = APIClient("unix:///absent.sock", version="1.41").create_host_config

    def create_container(self, image, command, **settings):
        if settings["labels"]["io.vllm-kiln.purpose"] == "smoke":
            self.created.append({"command": command, **settings, **settings["host_config"]})
        self.job = json.loads(settings["environment"].get("KILN_JOB", "null"))
        self.running = not self.job

    def put_archive(self, name, path, chunks):
        self.created[-1]["copied"] = b"".join(chunks)

    def get_archive(self, name, path):
        return [tarball(self.files.get(path, {}), "")], {}

    def inspect_container(self, name):
        return {"State": {"Running": self.running, "ExitCode": 0}}

    def kill(self, *_):
        self.running = False

    def logs(self, name, **_):
        if not self.job:
            return self.death.encode()
        self.jobs.append(self.job)
        by_tokens = {
            (*(step.token for step in reply.steps), reply.question.prompt): reply for reply in self.replies
        }
        scores = [self.score(by_tokens[(*item["tokens"], item["prompt"])]) for item in self.job["items"]]
        return json.dumps(scores).encode()

    def score(self, reply):
        rows = [{step.token: step.logprobs[step.token] - self.error} for step in reply.steps]
        best = [value for row in rows for value in row.values()]
        score = {"prompt_tokens": reply.prompt_tokens, "text": reply.text, "ended": True, "logprobs": rows}
        return score | {"best": best, "best_text": [], "best_answer": "", "entropy": 1, "entropy_variance": 1}

    def start(self, name=None):
        """The engine starts a container by name; a server is started with none."""
        if self.death and not name:
            raise ServerLostError("the server exited with code 1", died=True)

    def ask(self, questions):
        for question in questions:
            self.replies.append(self.reply(question))
        return self.replies[-len(questions) :]

    def reply(self, question):
        known = known_answers().answer_to(question.prompt, chat=question.chat)
        if known is None:
            token = len(self.replies)
            return Reply(question, str(token), (Step(token, {token: -0.1}),), 99)
        rows = zip(known.tokens, known.logprobs, strict=True)
        steps = tuple(Step(token, {token: row[token] - self.shared_error}) for token, row in rows)
        return Reply(question, known.text, steps, len(known.prompt_ids))

    def send(self, requests):
        if requests[0]["path"] == "/metrics":
            return [{"status": 200, "body": "vllm:num_requests_running 0"}]
        choice = {"message": {"content": '{"code": "qx7"}'}, "finish_reason": "stop"}
        return [{"status": 200, "body": json.dumps({"choices": [choice]})}]

    def field_of(self, path, request, key):
        if path == "/detokenize":
            return self.encoded
        self.encoded = request.get("prompt") or request["messages"][0]["content"]
        return known_answers().answers[0].prompt_ids

    flags = Server.flags

    def read_file(self, path):
        return None

    def processes(self):
        config = {
            "dtype": flag_value(self.created[-1]["command"], "--dtype") or self.dtype,
            "block_size": 16,
            "max_model_len": 512,
        }
        patches = {"ran": {"state": "applied"}, "idle": {"state": "not-needed"}}
        is_portable = "KILN_PORTABLE" in self.created[-1]["environment"]
        platform = verdicts.CPU_PLATFORM if is_portable else self.platform
        report = {"platform": platform, "config": config, "patch_processes": dict.fromkeys(patches, ())}
        report["open_nodes"] = self.open_nodes
        return [verdicts.ProcessReport(pid=1, roles=verdicts.ROLES, patches=patches, **report)]

    def run_healthcheck(self):
        return None

    def remove_container(self, *_, **__):
        self.running = False


@pytest.fixture
def engine(monkeypatch, tmp_path, host):
    fake = FakeEngine()
    audited = {"checks": [passed("audit", "")], "evidence": "static"}
    (tmp_path / "model").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    fake.connected(monkeypatch)
    monkeypatch.setattr(Engine, "local", lambda *_: Image("it", "sha256:1", 1, "linux/amd64", {}, ()))
    monkeypatch.setattr(
        proving, "audit_own_image", lambda _, __, found, reuse: proving.Proof(found.but(**audited))
    )

    def fetch_model(name, _):
        name, _, revision = name.partition("@")
        return Model(name, revision or name, tmp_path / "model")

    monkeypatch.setattr(proving, "fetch_model", fetch_model)
    monkeypatch.setattr(companions, "fetch_model", fetch_model)
    monkeypatch.setattr(server_checks, "Server", lambda *_: fake)
    return fake


@pytest.fixture
def smoke(kiln, engine, tmp_path, images):
    def test(name, *words, rehearse=False, expect=0):
        device = as_rehearsal(images.load(name), Catalog()) if rehearse else images.load(name)
        manifest = {
            "format": 1,
            "device": name,
            "rehearsal": rehearse,
            "spec": device.spec.model_dump(mode="json"),
        }
        engine.files["/opt/kiln/device.json"] = {"device.json": json.dumps(manifest)}
        report = tmp_path / "report.json"
        outcome = kiln("smoke", "--image", "it", "--report", report, *words)
        assert outcome.code == expect, outcome.err
        return outcome, json.loads(report.read_text())["images"][0] if report.exists() else None

    return test


def statuses(evidence):
    return {check["name"]: check["status"] for check in evidence["checks"]}


def test_with_its_card_an_image_runs_there(smoke, engine, host):
    host.install("ascend910b", "19e5:d802")
    engine.platform, engine.error = NPU, 0.003  # Too much for float32's limits.
    outcome, found = smoke("ascend910b", "--cards", "2,3", "--require", "device")
    card = {"name": "Huawei Ascend 910B", "pci_ids": ["19e5:d802:0000"], "cards": [2, 3], "driver": "600.1.2"}
    assert found["evidence"] == "device"
    assert found["accelerator"] == card
    assert found["limited_by"] == ""
    assert "card 2,3, driver 600.1.2" in outcome.out
    (server,) = engine.created
    assert [node["PathOnHost"] for node in server["Devices"]][:2] == ["/dev/davinci2", "/dev/davinci3"]
    assert server["environment"]["ASCEND_RT_VISIBLE_DEVICES"] == "0,1"
    assert "KILN_PORTABLE" not in server["environment"]
    assert server["NetworkMode"] == "none"
    assert server.get("Privileged") is None
    assert server["ShmSize"] == 2**30
    assert "/usr/local/dcmi" in [mount["Source"] for mount in server["Mounts"]]
    assert server["command"][1:3] == ["--tensor-parallel-size", "2"]
    assert engine.jobs[0]["items"][0]["dtype"] == "float16"


@pytest.mark.parametrize(("error", "status"), [(0, "passed"), (0.003, "failed")])
def test_what_bfloat16_hides_shows_in_float32(smoke, engine, error, status):
    engine.dtype, engine.error = "bfloat16", error
    _, found = smoke("cpu", expect=5 if error else 0)
    checks = {check["name"]: check["status"] for check in found["checks"]}
    assert checks["correctness"] == "passed"
    assert checks["float32"] == status
    assert found["dtype"] == "bfloat16"
    assert "float32" not in found["serve_flags"]


def test_a_chosen_dtype_is_tested_alone(smoke, engine):
    engine.dtype, engine.error = "bfloat16", 0.003
    _, found = smoke("cpu", "--", "--dtype=bfloat16")
    assert "float32" not in [check["name"] for check in found["checks"]]
    assert len(engine.created) == 1


def test_an_image_that_cannot_start_in_float32_is_not_blamed(smoke, engine, monkeypatch):
    engine.dtype, start = "bfloat16", engine.start

    def start_only_once(name=None):
        engine.death = "no such kernel" if len(engine.created) > 1 and not name else ""
        start(name)

    monkeypatch.setattr(engine, "start", start_only_once)
    _, found = smoke("cpu")
    assert statuses(found)["float32"] == "skipped"


def test_on_a_card_the_second_run_is_in_float16(smoke, engine, host):
    host.install("ascend910b", "19e5:d802")
    engine.platform = NPU
    engine.dtype = "bfloat16"
    engine.shared_error = 0.025  # As much as a 2% error in attention.
    _, found = smoke("ascend910b", expect=5)
    assert statuses(found)["known-answers"] == "passed"
    assert statuses(found)["float16"] == "failed"


def test_a_fault_that_the_reference_shares_fails_and_names_what_the_device_changed(smoke, engine, images):
    images.add("team", 'extends = "cpu"\npython.packages = ["transformers<5"]')
    engine.shared_error = 0.5
    outcome, found = smoke("team", expect=5)
    assert statuses(found)["correctness"] == "passed"
    assert statuses(found)["known-answers"] == "failed"
    assert "'The three primary colours are red,' was answered" in outcome.err
    assert "packages: transformers<5" in outcome.err
    assert "The log ends" not in outcome.err


def test_the_pinned_model_runs_beside_another_without_that_models_flags(smoke, engine, images):
    flags = '["--enforce-eager", "--hf-overrides", "{}", "--max-model-len", "99999"]'
    images.add("team", f'extends = "cpu"\nserve.args = {flags}')
    outcome, found = smoke("team", "--model", "team/own", "--", "--tokenizer-mode=mistral", "--dtype=float32")
    _, beside = engine.created
    assert beside["command"][1] == "--dtype=float32"
    assert "--tokenizer-mode=mistral" not in beside["command"]
    assert b'"args": ["--enforce-eager", "--max-model-len", "512"]' in beside["copied"]
    assert [(witness["model"], witness["witness"]) for witness in found["witnesses"]] == [
        ("team/own", "transformers"),
        (PINNED, "known-answers"),
        (PINNED, "transformers"),
    ]
    assert "the image's transformers for team/own; known answers" in outcome.out


def test_another_model_does_not_pass_where_the_pinned_one_fails(smoke, engine):
    engine.shared_error = 0.5
    outcome, _ = smoke("cpu", "--model", "team/own", expect=5)
    assert f"known-answers: with {PINNED}" in outcome.err


def test_a_model_that_the_reference_cannot_score_is_said_to_be_uncompared(
    smoke, engine, tmp_path, monkeypatch
):
    monkeypatch.setattr(
        "vllm_kiln.proving.setup.SmokeSetup.obstacle_to_reference",
        lambda setup, _: "" if setup.has_known_answers else "it is too large",
    )
    _, found = smoke("cpu", "--model", "team/large")
    assert found["compared_model"] == PINNED
    assert statuses(found)["model-correctness"] == "skipped"
    assert statuses(found)["correctness"] == "passed"


def test_a_quantised_model_that_the_portable_kernels_decline_blocks_nothing(smoke, engine, tmp_path):
    smoke("cpu")
    (tmp_path / "model/config.json").write_text('{"quantization_config": {"quant_method": "awq"}}')
    engine.death = "The portable CPU kernels do not support awq"
    _, found = smoke("cpu", "--model", "team/awq", expect=5)
    assert [check.get("inconclusive") for check in found["checks"] if check["status"] == "failed"] == [True]


def test_a_platform_class_is_a_glob_and_gpus_are_requested(smoke, engine, host):
    host.install("cuda", "10de:2330")
    engine.platform = "vllm.platforms.cuda.NvmlCudaPlatform"
    assert smoke("cuda", "--cards", "1")[1]["evidence"] == "device"
    assert engine.created[0]["DeviceRequests"][0]["DeviceIDs"] == ["1"]


def test_computing_on_the_cpu_beside_a_card_is_no_device_evidence(smoke, host):
    host.install("mlu370", "cabc:0370")
    assert "computes on the CPU" in smoke("mlu370", expect=5)[0].err


def test_a_plugin_with_a_cpu_mode_must_open_its_card(smoke, engine, host):
    engine.platform = "sendnn_inference.platform.SpyrePlatform"
    _, found = smoke("spyre")
    variables = engine.created[0]["environment"]
    assert variables["SENDNN_INFERENCE_DYNAMO_BACKEND"] == "eager"
    assert "KILN_PORTABLE" not in variables
    assert found["evidence"] == "cpu"
    assert "its CPU mode" in found["limited_by"]
    host.install("spyre", "1014:06a7")
    engine.open_nodes = ["/dev/null", "/dev/vfio-other"]
    assert "a worker has not opened /dev/vfio" in smoke("spyre", expect=5)[0].err
    engine.open_nodes = ["/dev/vfio/17"]
    time.sleep(1)  # Only a later pass lifts the failure.
    assert smoke("spyre")[1]["evidence"] == "device"


def test_the_vendors_runtime_is_asked_for(smoke, engine, host):
    host.install("gaudi", "1da3:1020")
    engine.platform = "vllm_gaudi.platform.HpuPlatform"
    assert smoke("gaudi", "--cards=1")[1]["evidence"] == "device"
    given = engine.created[0]
    assert given["Runtime"] == "habana"
    assert given["CapAdd"] == ["SYS_NICE"]
    assert given.get("Devices") is None
    assert given["environment"]["HABANA_VISIBLE_DEVICES"] == "1"


def test_the_card_model_is_for_the_card_alone(smoke, engine, host):
    assert "SmolLM2" in smoke("vacc")[1]["model"]
    host.install("vacc", "1ec6:0100:0022")
    engine.platform = "vllm_vacc.platform.VaccPlatform"
    assert smoke("vacc")[1]["model"] == "Qwen/Qwen3-0.6B"
    assert "KILN_PORTABLE" not in engine.created[-2]["environment"]
    assert engine.created[-1]["environment"]["KILN_PORTABLE"] == "1"  # The card cannot run the pinned model.


def test_with_no_card_it_runs_in_portable_mode_and_says_why(smoke, engine):
    outcome, found = smoke("ascend910b")
    assert found["evidence"] == "cpu"
    assert found["accelerator"] is None
    assert "this host has none" in found["limited_by"]
    assert found["limited_by"] in outcome.out
    assert "with the portable kernels" in outcome.out
    assert engine.created[0]["environment"]["KILN_PORTABLE"] == "1"
    assert not engine.created[0].get("Devices")
    assert "this host has none" in smoke("ascend910b", "--require", "device", expect=5)[0].err


def test_a_card_that_cannot_be_wired_lowers_the_level_unless_it_was_asked_for(smoke, host):
    host.install("mlu370", "cabc:0370")
    host.remove("/dev/cambricon_ctl")
    assert "/dev/cambricon_ctl" in smoke("mlu370", "--cards", "0", expect=3)[0].err
    _, found = smoke("mlu370")
    assert found["evidence"] == "cpu"
    assert "/dev/cambricon_ctl" in found["limited_by"]


def test_a_cpu_without_the_images_instructions_starts_no_server(smoke, engine, images):
    images.add("wide", 'extends = "cpu"\nhardware.cpu_flags = ["avx512f"]')
    _, found = smoke("wide", expect=5)
    assert found["evidence"] == "static"
    assert engine.created == []
    assert "needs avx512f; Old Xeon" in found["limited_by"]


def test_a_vendors_server_that_dies_without_its_card_fails(smoke, engine):
    engine.death = "ImportError: libcndrv.so is absent"
    outcome, found = smoke("mlu370", expect=5)
    assert found["evidence"] == "none"
    assert "smoke.needs_card = true" in outcome.err


def test_a_device_may_say_that_it_needs_its_card(smoke, engine, images):
    images.add("declared", 'extends = "mlu370"\nsmoke.needs_card = true')
    _, found = smoke("declared")
    assert found["evidence"] == "static"
    assert engine.created == []


@pytest.mark.parametrize(("device", "rehearse"), [("cuda", False), ("cpu", False), ("mlu370", True)])
def test_any_other_death_counts_against_the_image(smoke, engine, device, rehearse):
    engine.death = "ImportError: no"
    _, found = smoke(device, rehearse=rehearse, expect=5)
    assert [check.get("inconclusive") for check in found["checks"] if check["status"] == "failed"] == [None]


def test_a_failure_has_its_log_remedy_and_command(smoke, engine):
    engine.death = "loading\nFatal Python error: Bus error\n"
    outcome, found = smoke("cpu", "--timeout=9", expect=5)
    (log,) = cache_folder("logs", "cpu").iterdir()
    for part in (
        "health: the server exited",
        "| loading",
        "--shm-size",
        str(log),
        "--image it --keep --timeout 9",
    ):
        assert part in outcome.err
    assert str(log) not in json.dumps(found)


def test_wrong_answers_in_portable_mode_fail(smoke, engine):
    engine.error = 0.003
    assert "differ from float32" in smoke("mlu370", expect=5)[0].err


def test_a_rehearsal_stays_at_cpu_beside_a_card_and_lists_what_is_simulated(smoke, engine, host):
    host.install("mlu370", "cabc:0370")
    outcome, found = smoke("mlu370", rehearse=True)
    assert found["evidence"] == "cpu"
    assert found["rehearsal"] is True
    assert found["patches_run"] == ["ran"]
    assert all(part in " ".join(found["simulated"]) for part in ("vllm-0.6", "MLU370-X8", "hardware wiring"))
    assert "mlu370 (rehearsal" in outcome.out
    assert not engine.created[0].get("Devices")


def test_the_vendors_logs_are_collected_without_secrets(smoke, engine, images, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_very_hidden")
    images.add("noisy", 'extends = "cpu"\nsmoke.logs = ["/var/log/npu", "/absent"]')
    engine.files["/var/log/npu"], engine.death = {"npu/a/1.log": "token hf_very_hidden"}, "gone"
    outcome, _ = smoke("noisy", expect=5)
    (copy,) = cache_folder("logs").glob("noisy/*/var/log/npu/a/1.log")
    assert copy.read_text() == "token ****"
    assert str(copy.parents[4]) in outcome.err


def test_a_second_test_waits_for_the_same_card_only(smoke, engine, host):
    host.install("ascend910b", "19e5:d802")
    engine.platform, hardware = NPU, Catalog().load("ascend-a3").spec.hardware
    events, waiting = [], threading.Event()

    def watch(event):
        events.append(event.text)
        waiting.set()

    def take(card):
        with lock_cards(hardware, [card], Progress(watch)):
            events.append(card)
        waiting.set()

    def while_serving():
        take(0)
        waiting.clear()
        rival.start()
        waiting.wait()
        events.append("served")

    rival = threading.Thread(target=take, args=(1,))
    engine.run_healthcheck = while_serving
    smoke("ascend910b", "--cards", "1")
    rival.join()
    assert events == [0, "Waiting for card 1, which another test is using.", "served", 1]


def test_zen_is_forced_elsewhere_and_must_be_vllms_own_choice_on_its_processor(smoke, engine, host, images):
    zen = "vllm.platforms.zen_cpu.ZenCpuPlatform"
    images.add("epyc", 'extends = "zen"\nsmoke.operators = []')
    engine.platform = zen
    assert smoke("epyc")[1]["evidence"] == "cpu"
    host.add("/proc/cpuinfo", "vendor_id : AuthenticAMD\nmodel name : EPYC 9654\nflags : avx2 avx512f\n")
    _, found = smoke("epyc")
    assert found["evidence"] == "device"
    assert found["accelerator"]["name"] == "EPYC 9654"
    forced, own = engine.created
    assert forced["environment"]["KILN_PLATFORM"] == f"zentorch,{zen}"
    assert "float32" in forced["command"]
    assert own["environment"]["KILN_PLATFORM"] == ""
    assert "float32" not in own["command"]
    assert "operators" not in [check["name"] for check in found["checks"]]
    engine.platform = verdicts.CPU_PLATFORM
    assert f"not {zen}" in smoke("epyc", expect=5)[0].err


def test_operators_that_the_worker_does_not_report_fail_the_test(smoke, engine):
    assert "did not run in the worker" in smoke("cpu-native", expect=5)[0].err
    assert "_C::cpu_attention_with_kv_cache" in engine.created[0]["environment"]["KILN_WATCH_OPERATORS"]


def test_a_devices_program_comes_from_its_file_here_and_its_failure_blocks(smoke, images, monkeypatch):
    def fail(_, program):
        return failed(program.name, program.command)

    images.add("team", 'extends = "cpu"\nsmoke.run = "pytest tests"')
    monkeypatch.setattr(SmokeSetup, "asks_for_token_ids", False)
    monkeypatch.setattr(server_checks.ServerChecks, "_team_program", fail)
    assert "never taken from an image" in smoke("team", expect=2)[0].err
    outcome, _ = smoke("team", "--images", images, expect=5)
    assert "team-run: pytest tests" in outcome.err
    assert "This failure blocks the image" in outcome.err
