"""What a log shows when standard error is not a terminal."""

import pytest

from vllm_kiln._util.progress import Progress
from vllm_kiln.cli import terminal


@pytest.mark.parametrize(
    ("size", "fraction", "shown"),
    [
        (0, 0, ""),
        (200_000, 0.0004, ""),
        (3e6, 0.001, "  3 MB\n"),
        (300e6, 0.5, "  300 MB, 50%\n"),
    ],
)
def test_a_transfer_shows_no_zeros(monkeypatch, capsys, size, fraction, shown):
    monkeypatch.setattr(terminal, "_SECONDS_BETWEEN_ACTIVITIES", -1)
    Progress(terminal.Terminal()).moved(size, fraction)
    assert capsys.readouterr().err == shown


def test_a_short_transfer_outside_a_step_shows_nothing(capsys):
    Progress(terminal.Terminal()).moved(5e6, 0.2)
    assert capsys.readouterr().err == ""
