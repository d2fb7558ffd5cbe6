import re

import pytest

from vllm_kiln_plugin.vendors._vacc_bootinfos import record_boot


@pytest.fixture
def boot_file(tmp_path):
    return tmp_path / ".bootinfos"


def test_each_boot_adds_one_and_leaves_one_line(tmp_path, boot_file, caplog):
    assert [record_boot(tmp_path) for _ in range(3)] == [1, 2, 3]
    assert re.fullmatch(r"\[vccl\]@@@\d{4}-\d\d-\d\d \d\d:\d\d:\d\d cycle 3\n", boot_file.read_text())
    assert list(tmp_path.iterdir()) == [boot_file]
    assert not caplog.records


@pytest.mark.parametrize(
    ("stored", "cycle"), [(9_999_999, 10_000_000), (10_000_000, 10_000_001), (10_000_001, 1)]
)
def test_the_count_restarts_once_it_is_above_ten_million(tmp_path, boot_file, stored, cycle):
    boot_file.write_text(f"[vccl]@@@Thu Jan  1 00:00:00 2026 cycle {stored}")
    assert record_boot(tmp_path) == cycle
    assert boot_file.read_text().endswith(f" cycle {cycle}\n")


@pytest.mark.parametrize(
    "content", [b"", b"\xff\x00", b"[vccl]@@@now cycle -4", b"[vccl]@@@now cycle " + b"9" * 5000]
)
def test_a_damaged_file_warns_and_starts_again(tmp_path, boot_file, caplog, content):
    boot_file.write_bytes(content)
    assert record_boot(tmp_path) == 1
    assert "damaged" in caplog.text
    assert record_boot(tmp_path) == 2


def test_a_read_only_file_warns_and_is_kept(tmp_path, boot_file, caplog):
    boot_file.write_text("[vccl]@@@now cycle 7\n")
    boot_file.chmod(0o444)
    assert record_boot(tmp_path) is None
    assert "read-only" in caplog.text
    assert boot_file.read_text() == "[vccl]@@@now cycle 7\n"


def test_a_failed_write_warns_and_keeps_the_count(tmp_path, boot_file, caplog):
    record_boot(tmp_path)
    (tmp_path / ".bootinfos.part").symlink_to(tmp_path / "absent/draft")
    assert record_boot(tmp_path) is None
    assert "not counted" in caplog.text
    assert record_boot(tmp_path) == 2


def test_a_missing_folder_warns(tmp_path, caplog):
    assert record_boot(tmp_path / "absent") is None
    assert "writable working directory" in caplog.text
