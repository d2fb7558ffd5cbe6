import json

import pytest

from vllm_kiln.errors import UsageError
from vllm_kiln.evidence import records as evidence
from vllm_kiln.evidence.records import Report, failed, passed, skipped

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


def test_a_report_reads_back_and_holds_no_password(tmp_path):
    image = evidence.not_built("cpu", "cannot reach https://me:hunter2@mirror.example/x")
    path = tmp_path / "new/report.json"
    evidence.write_report(path, Report(images=[image]))
    written = json.loads(path.read_text())
    assert written["schema"] == 1
    assert {"device", "image", "id", "rehearsal", "checks"} < set(written["images"][0])
    assert written["images"][0]["evidence"] == "none"
    assert "hunter2" not in path.read_text()
    assert evidence.read_report(path).images == [image]


@pytest.mark.parametrize("text", ["", "[]", '{"schema": 2, "images": []}', '{"schema": 1, "images": [{}]}'])
def test_a_file_that_is_no_report_is_refused(tmp_path, text):
    (tmp_path / "report.json").write_text(text)
    with pytest.raises(UsageError, match="not a report of schema 1"):
        evidence.read_report(tmp_path / "report.json")


def test_a_report_that_cannot_be_written_is_explained(tmp_path):
    with pytest.raises(UsageError, match="cannot be written"):
        evidence.write_report(tmp_path, Report(images=[]))
