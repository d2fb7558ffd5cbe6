import json

import pytest

from vllm_kiln import evidence, proving
from vllm_kiln.errors import BuildError, SmokeError, UsageError
from vllm_kiln.evidence import Diagnosis, ImageEvidence, Report, failed, passed, skipped

AUDITED = [passed("packages", "")]


@pytest.mark.parametrize(
    ("audit", "smoke", "level"),
    [
        (AUDITED, [passed("correctness", ""), skipped("long-prompt", "unpaged")], "cpu"),
        (AUDITED, [passed("chat", ""), skipped("correctness", "")], "static"),
        (AUDITED, [passed("correctness", ""), failed("shutdown", "")], "none"),
        ([*AUDITED, failed("patches", "")], [], "none"),
        ([skipped("packages", "")], [passed("correctness", "")], "none"),
    ],
)
def test_levels(audit, smoke, level):
    assert evidence.level_of(audit, smoke) == level


def test_a_report_reads_back_and_holds_no_password_or_local_path(tmp_path):
    image = evidence.not_built("cpu", "cannot reach https://me:hunter2@mirror.example/x")
    diagnosis = Diagnosis(stage="smoke", log=tmp_path / "log", command=f"smoke --model {tmp_path}")
    path = tmp_path / "new/report.json"
    evidence.write_report(path, Report(images=[image.model_copy(update={"diagnosis": diagnosis})]))
    written = json.loads(path.read_text())
    assert written["schema"] == 1
    assert {"device", "image", "id", "rehearsal", "checks"} < set(written["images"][0])
    assert written["images"][0]["evidence"] == "none"
    assert "hunter2" not in path.read_text()
    assert str(tmp_path) not in path.read_text()
    assert evidence.read_report(path).images == [image]


@pytest.mark.parametrize("text", ["", "[]", '{"schema": 2, "images": []}', '{"schema": 1, "images": [{}]}'])
def test_a_file_that_is_no_report_is_refused(tmp_path, text):
    (tmp_path / "report.json").write_text(text)
    with pytest.raises(UsageError, match="not a report of schema 1"):
        evidence.read_report(tmp_path / "report.json")


def test_a_report_that_cannot_be_written_is_explained(tmp_path):
    with pytest.raises(UsageError, match="cannot be written"):
        evidence.write_report(tmp_path, Report(images=[]))


@pytest.mark.parametrize(
    ("stage", "check", "kind"), [("audit", "audit", BuildError), ("smoke", "health", SmokeError)]
)
def test_a_failure_has_its_log_remedy_and_command(tmp_path, stage, check, kind):
    (tmp_path / "log").write_text("loading\nFatal Python error: Bus error\n")
    diagnosis = Diagnosis(stage=stage, log=tmp_path / "log", command="do it again")
    error = proving.failure(ImageEvidence(device="cpu", checks=[failed(check, "died")], diagnosis=diagnosis))
    assert type(error) is kind
    for part in (f"{check}: died", "Bus error", "--shm-size", str(tmp_path / "log"), "do it again"):
        assert part in str(error)


def test_only_a_failed_check_is_a_failure():
    assert proving.failure(ImageEvidence(device="cpu", checks=[*AUDITED, skipped("chat", "")])) is None
    assert type(proving.failure(evidence.not_built("cpu", "no disk"))) is BuildError
