"""The smoke test against servers that go wrong in known ways, each an image made from the real one."""

import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from vllm_kiln import proving
from vllm_kiln.devices.schema import Smoke
from vllm_kiln.downloads.models import fetch_model
from vllm_kiln.engine.client import connect, find_image
from vllm_kiln.errors import BuildError, SmokeError, UsageError
from vllm_kiln.evidence import passed
from vllm_kiln.progress import Progress
from vllm_kiln.smoke.options import SmokeOptions

FAKE_SERVER = (Path(__file__).parents[1] / "support/fake_server.py").read_text()
# Attention scores 10% too large: the text stays fluent, and the chat answer stays right.
BROKEN_KERNEL = """
import dataclasses
from vllm_kiln_plugin.import_hooks import when_imported

def spoil(module):
    attend = module.paged_attention
    module.paged_attention = lambda *given: attend(
        *given[:-1], dataclasses.replace(given[-1], scale=given[-1].scale * 1.1)
    )

when_imported("vllm_kiln_plugin.portable.attention", spoil)
"""


@pytest.fixture(scope="module")
def client():
    return connect()


@pytest.fixture
def derive(client, cpu_image, tmp_path):
    made = []

    def build(instructions, code=""):
        context = tmp_path / f"context-{len(made)}"
        context.mkdir()
        (context / "code.py").write_text(code)
        (context / "code.py").chmod(0o644)
        # The label makes each image new, so that no stored evidence applies to it.
        (context / "Dockerfile").write_text(f"FROM {cpu_image}\nLABEL test={context}\n{instructions}\n")
        made.append(client.images.build(path=str(context), forcerm=True, network_mode="none")[0].id)
        return find_image(client, made[-1])

    yield build
    left = [container for image in made for container in containers_of(client, image)]
    for container in left:
        client.api.remove_container(container["Id"], force=True)
    for image in made:
        client.api.remove_image(image)
    assert not left


@pytest.fixture
def fake(derive):
    def build(fault, variables=""):
        entrypoint = 'ENTRYPOINT ["python", "/fake_server.py"]'
        return derive(
            f"COPY code.py /fake_server.py\nENV FAULT={fault} {variables}\n{entrypoint}", FAKE_SERVER
        )

    return build


@pytest.fixture
def smoke(client, monkeypatch):
    """Prove an image without its audit, which would only repeat itself."""
    audited = {"checks": [passed("audit", "")]}
    monkeypatch.setattr(proving, "_audited", lambda _client, found, _: found.model_copy(update=audited))
    return lambda image, progress=None, **options: proving.prove(
        client, image, SmokeOptions(**options), progress or Progress()
    )


def containers_of(client, image_id):
    return client.api.containers(all=True, filters={"ancestor": image_id})


def having(status, evidence):
    return {check.name: check.detail for check in evidence.checks if check.status == status}


def test_a_correct_server_passes_despite_proxies_a_key_and_a_private_folder(
    client, fake, tmp_path, monkeypatch
):
    image = fake("none", "http_proxy=http://127.0.0.1:9 HTTP_PROXY=http://127.0.0.1:9")
    folder = shutil.copytree(fetch_model(Smoke().model, Progress()).folder, tmp_path / "private")
    (folder / "config.json").chmod(0o600)
    folder.chmod(0o700)
    flags = ("--port", "8123", "--api-key", "open-sesame", "--served-model-name", "mine")
    options = SmokeOptions(str(folder), vllm_arguments=flags)
    evidence = proving.prove(client, image, options, Progress())
    assert (evidence.evidence, having("failed", evidence)) == ("cpu", {})
    assert {"healthcheck", "long-prompt", "shutdown", "correctness"} < set(having("passed", evidence))
    assert "Paris" in evidence.answer.text
    assert "open-sesame" not in evidence.model_dump_json() + evidence.diagnosis.log.read_text()
    assert str(tmp_path) not in evidence.model_dump_json()

    monkeypatch.setattr(client.api, "create_container", lambda *_, **__: pytest.fail("a container"))
    again = proving.prove(client, image, options, Progress())
    assert (again.reused, again.checks) == (True, evidence.checks)
    for change in ({"reuse": False}, {"keep": True}, {"vllm_arguments": flags[2:]}, {"model": ""}):
        with pytest.raises(pytest.fail.Exception, match="a container"):
            proving.prove(client, image, replace(options, **change), Progress())


@pytest.mark.parametrize("fault", ["repeats-a-character", "loops", "fluent-but-wrong"])
def test_a_wrong_answer_fails(fake, smoke, fault):
    evidence = smoke(fake(fault))
    assert evidence.evidence == "none"
    assert "chat" in having("passed", evidence)
    assert "should be" in having("failed", evidence)["correctness"]


def test_empty_text_fails(fake, smoke):
    evidence = smoke(fake("empty-text"))
    assert having("failed", evidence)["chat"] == "the text is empty"
    assert "correctness" in having("skipped", evidence)


def test_ignoring_sigterm_fails(fake, smoke):
    assert "still running" in having("failed", smoke(fake("ignores-sigterm")))["shutdown"]


@pytest.mark.parametrize(
    ("fault", "timeout", "check", "detail"),
    [
        ("never-answers", 8, "chat", "the deadline of 8 s passed"),
        ("always-503", 6, "health", "the deadline of 6 s passed"),
        ("dies-on-a-request", 600, "chat", "exited with code 7"),
    ],
)
def test_a_lost_server_fails_with_its_log_kept(fake, smoke, fault, timeout, check, detail):
    evidence = smoke(fake(fault), timeout=timeout)
    assert list(having("failed", evidence)) == [check]
    assert detail in having("failed", evidence)[check]
    assert {"streaming", "shutdown", "correctness"} < set(having("skipped", evidence))
    assert "fake server starting" in evidence.diagnosis.log.read_text()


def test_death_at_start_is_explained_and_never_reused(client, fake, smoke):
    image = fake("dies-at-start")
    error = proving.failure(smoke(image))
    assert type(error) is SmokeError
    for part in (
        "exited with code 1",
        "can't allocate memory",
        "Memory ran out",
        f"smoke --image {image.id}",
    ):
        assert part in str(error)
    assert not smoke(image).reused
    smoke(image, keep=True)
    (kept,) = containers_of(client, image.id)
    client.api.remove_container(kept["Id"])


def test_an_interrupt_removes_the_container(client, fake, smoke):
    class Impatient(Progress):
        def activity(self, text):
            raise KeyboardInterrupt

    image = fake("never-answers")
    with pytest.raises(KeyboardInterrupt):
        smoke(image, Impatient())
    assert not containers_of(client, image.id)


def test_an_audit_that_cannot_run_fails_and_skips_the_smoke_test(client, derive):
    evidence = proving.prove(client, derive("ENV PATH=/nowhere"), SmokeOptions(), Progress())
    assert type(proving.failure(evidence)) is BuildError
    assert having("skipped", evidence)["correctness"] == "the audit failed"


def test_a_foreign_image_is_refused(client, derive):
    with pytest.raises(UsageError, match="not built by vllm-kiln"):
        proving.prove(client, derive("USER 0\nRUN rm /opt/kiln/device.json"), None, Progress())


def test_a_subtly_broken_kernel_in_real_vllm_fails_only_correctness(derive, smoke):
    image = derive("COPY code.py /broken/sitecustomize.py\nENV PYTHONPATH=/broken", BROKEN_KERNEL)
    evidence = smoke(image, vllm_arguments=("--dtype", "bfloat16"))
    assert "Paris" in evidence.answer.text
    assert list(having("failed", evidence)) == ["correctness"]
    assert "differ from float32 transformers" in having("failed", evidence)["correctness"]
