import pytest

from support.site import cache_folder
from vllm_kiln._util.files import replacing
from vllm_kiln.commands.workspace import explained


def test_interrupted_write_leaves_the_old_file_and_nothing_else(tmp_path):
    def write_half():
        with replacing(tmp_path / "lock") as partial:
            partial.write_text("half")
            raise KeyboardInterrupt

    (tmp_path / "lock").write_text("old")
    with pytest.raises(KeyboardInterrupt):
        write_half()
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_a_full_disk_is_named_and_the_older_file_is_kept(tmp_path):
    target = tmp_path / "image.tar"
    target.write_text("older")
    with (
        pytest.raises(OSError, match="No space") as raised,
        replacing(target),
        open("/dev/full", "w") as full,
    ):
        full.write("newer")
    error = explained(raised.value, cache_folder())
    assert error.exit_code == 3
    assert target.read_text() == "older"
    assert str(target) in error.problem
    assert "The disk mounted at /" in error.remedy
    assert "prune" not in error.remedy
