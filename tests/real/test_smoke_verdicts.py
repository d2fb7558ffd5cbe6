"""The smoke test against servers that go wrong in known ways, in an image made from the real one."""

import io
import json
import shutil
import tarfile
from pathlib import Path

import docker
import pytest

from support.site import this_site
from vllm_kiln._util.cache import Cache
from vllm_kiln.devices.schema import Smoke
from vllm_kiln.downloads.models import fetch_model
from vllm_kiln.engine.connecting import connect
from vllm_kiln.errors import BuildError, SmokeError, UsageError
from vllm_kiln.evidence.records import passed
from vllm_kiln.evidence.rules import faults
from vllm_kiln.proving import prove as proving
from vllm_kiln.proving.placement import SmokeOptions

FAKE_SERVER = (Path(__file__).parents[1] / "support/fake_server.py").read_text()
SEEDED_FAULTS = (Path(__file__).parents[1] / "support/seeded_faults.py").read_text()


@pytest.fixture(scope="module")
def client():
    return connect(this_site())


def archive(files):
    stream = io.BytesIO()
    with tarfile.open(fileobj=stream, mode="w") as tar:
        for name, text in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(text.encode())
            tar.addfile(member, io.BytesIO(text.encode()))
    return stream.getvalue()


@pytest.fixture(scope="module")
def image(client, cpu_image):
    """One image serves every fault, because some storage drivers take half a minute to add a layer."""
    variables = dict.fromkeys(("http_proxy", "HTTP_PROXY"), "http://127.0.0.1:9")
    variables["REAL_ENTRYPOINT"] = json.dumps(client.api.inspect_image(cpu_image)["Config"]["Entrypoint"])
    entrypoint = ["python", "/fake_server.py", "python", "-m", "vllm_kiln_plugin.entrypoint"]
    container = docker.from_env(timeout=600).containers.create(
        cpu_image, entrypoint=entrypoint, environment=variables
    )
    try:
        files = {"fake_server.py": FAKE_SERVER, "broken/sitecustomize.py": SEEDED_FAULTS}
        container.put_archive("/", archive(files))
        made = container.commit().id
    finally:
        container.remove()
    yield client.find(made)
    client.api.remove_image(made, noprune=True)


@pytest.fixture
def image_of(client):
    """Make an image that holds nothing but the given files."""
    made = []

    def build(files):
        made.append(json.loads(client.api.import_image_from_data(archive(files)))["status"])
        return client.find(made[-1])

    yield build
    client.api.remove_image(*made)


@pytest.fixture(autouse=True)
def no_container_is_left(client, image):
    yield
    left = containers_of(client, image.id)
    for container in left:
        client.api.remove_container(container["Id"], force=True)
    assert not left


@pytest.fixture
def smoke(image, monkeypatch):
    """Prove the image without its audit, which would only repeat itself."""
    audited = {"checks": [passed("audit", "")]}
    monkeypatch.setattr(
        proving, "audit_own_image", lambda _, __, found, reuse: proving.Proof(found.but(**audited))
    )

    def run(fault, *flags, listener=None, **options):
        chosen = SmokeOptions(vllm_arguments=("--fault", fault, *flags), **options)
        proof = proving.prove(connect(this_site(listener)), image, chosen, reuse=True)
        run.error = proof.error
        return proof.evidence

    return run


@pytest.fixture
def last_log(monkeypatch):
    """Reads this test's last smoke log. Another suite may be writing to the same folder."""
    logs = {}
    new_log = Cache.new_log

    def recorded(cache, subject, kind):
        logs[kind] = new_log(cache, subject, kind)
        return logs[kind]

    monkeypatch.setattr(Cache, "new_log", recorded)
    return lambda: logs["smoke"].text()


def containers_of(client, image_id):
    return client.api.containers(all=True, filters={"ancestor": image_id})


def having(status, evidence):
    return {check.name: check.detail for check in evidence.checks if check.status == status}


def test_a_correct_server_passes_despite_proxies_a_key_and_a_private_folder(
    client, image, tmp_path, monkeypatch, last_log
):
    folder = shutil.copytree(fetch_model(Smoke().model, this_site()).folder, tmp_path / "private")
    (folder / "config.json").chmod(0o600)
    folder.chmod(0o700)
    flags = ("--fault", "none", "--port", "8123", "--api-key", "open-sesame", "--served-model-name", "mine")
    options = SmokeOptions(model=folder, vllm_arguments=flags)
    proof = proving.prove(client, image, options)
    evidence = proof.evidence
    assert evidence.evidence == "cpu", proof.error
    assert {"healthcheck", "long-prompt", "shutdown", "correctness"} < set(having("passed", evidence))
    assert "Paris" in evidence.answer.text
    assert "open-sesame" not in evidence.model_dump_json() + last_log()
    assert str(tmp_path) not in evidence.model_dump_json()

    monkeypatch.setattr(client.api, "create_container", lambda *_, **__: pytest.fail("a container"))
    again = proving.prove(client, image, options, reuse=True).evidence
    assert (again.reused, again.checks) == (True, evidence.checks)
    for change in ({}, {"keep": True}, {"run": "true"}, {"vllm_arguments": flags[:2]}, {"model": ""}):
        with pytest.raises(pytest.fail.Exception, match="a container"):
            proving.prove(client, image, options.model_copy(update=change), reuse=bool(change))


@pytest.mark.parametrize(
    "fault",
    [
        "fluent-but-wrong",
        pytest.param("repeats-a-character", marks=pytest.mark.large),
        pytest.param("loops", marks=pytest.mark.large),
    ],
)
def test_a_wrong_answer_fails(smoke, fault):
    evidence = smoke(fault)
    assert evidence.evidence == "none"
    assert "chat" in having("passed", evidence)
    assert "should be" in having("failed", evidence)["correctness"]
    assert [check.name for check in faults(evidence)] == ["sampling", "known-answers", "correctness"]


def test_empty_text_fails(smoke):
    evidence = smoke("empty-text")
    assert having("failed", evidence)["chat"] == "the text is empty"
    assert "correctness" in having("skipped", evidence)


def test_ignoring_sigterm_fails(smoke):
    assert "still running" in having("failed", smoke("ignores-sigterm"))["shutdown"]


@pytest.mark.parametrize(
    ("fault", "timeout", "check", "detail"),
    [
        ("never-answers", 8, "chat", "the deadline of 8 s passed"),
        ("always-503", 6, "health", "the deadline of 6 s passed"),
        ("dies-on-a-request", 600, "chat", "exited with code 7"),
    ],
)
def test_a_lost_server_fails_with_its_log_kept(smoke, last_log, fault, timeout, check, detail):
    evidence = smoke(fault, timeout=timeout)
    assert list(having("failed", evidence)) == [check]
    assert detail in having("failed", evidence)[check]
    assert bool(faults(evidence)) == (fault == "dies-on-a-request")  # A deadline is the test's own.
    assert {"streaming", "shutdown", "correctness"} < set(having("skipped", evidence))
    assert "fake server starting" in last_log()


def test_death_at_start_is_explained_and_never_reused(client, image, smoke):
    smoke("dies-at-start")
    error = smoke.error
    assert type(error) is SmokeError
    for part in (
        "exited with code 1",
        "can't allocate memory",
        "Memory ran out",
        f"smoke --image {image.id}",
    ):
        assert part in str(error)
    assert not smoke("dies-at-start").reused
    smoke("dies-at-start", keep=True)
    (kept,) = containers_of(client, image.id)
    client.api.remove_container(kept["Id"])


def test_an_interrupt_removes_the_container(client, image, smoke):
    def impatient(event):
        if event.text == "checking chat":
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        smoke("never-answers", listener=impatient)
    assert not containers_of(client, image.id)


def test_an_audit_that_cannot_run_fails_and_skips_the_smoke_test(client, image_of):
    device = {"format": 1, "device": "bare", "spec": {"serve": {}, "smoke": {"model": Smoke().model}}}
    proof = proving.prove(client, image_of({"opt/kiln/device.json": json.dumps(device)}), SmokeOptions())
    assert type(proof.error) is BuildError
    assert having("skipped", proof.evidence)["correctness"] == "the audit failed"


def test_a_foreign_image_with_no_vllm_is_refused(client, image_of):
    with pytest.raises(UsageError, match="has no vLLM"):
        proving.prove(client, image_of({"hello": ""}), None)


@pytest.mark.faults
def test_an_error_of_2_percent_in_attention_fails_the_default_run(smoke):
    evidence = smoke("broken-kernel")
    assert ("Paris" in evidence.answer.text, evidence.dtype) == (True, "bfloat16")
    ((name, detail),) = having("failed", evidence).items()
    assert name in ("correctness", "float32")  # Whether bfloat16 alone shows it depends on the CPU.
    assert "log-probabilities differ" in detail
