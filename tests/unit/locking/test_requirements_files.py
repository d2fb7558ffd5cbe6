import pytest

from support.mirror import tarball
from vllm_kiln.errors import UsageError
from vllm_kiln.locking.vllm_source import vllm_requirements


@pytest.fixture(params=["folder", "archive"])
def read(request, tmp_path):
    def run(common, **others):
        files = {f"vllm/requirements/{name}.txt": text for name, text in {"common": common, **others}.items()}
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text, encoding="utf-8")
        (tmp_path / "vllm.tar.gz").write_bytes(tarball(files, "gz"))
        source = tmp_path / ("vllm" if request.param == "folder" else "vllm.tar.gz")
        return vllm_requirements(source, str(source))

    return run


def test_lines_stay_as_written_because_locks_hold_them(read):
    lines = ["B >= 1,  <2", "a[x]==1 ; python_version > '3.11'"]
    assert (
        read(f"# note\n--extra-index-url https://a.example\n{lines[0]}  # why\n\n {lines[1]}").wanted == lines
    )


def test_includes_continuations_hashes_and_a_bom_are_read_as_pip_reads_them(read):
    found = read(
        "\ufeffa>=1,\\\r\n<2\r\n-r more.txt\r\n--requirement=../requirements/last.txt\r\n-c pins.txt\r\n",
        more="b==1 \\\n    --hash=sha256:00\n-rlast.txt",
        last="c" + " " * 100_000 + "# far",
        pins="d<3",
    )
    assert found.wanted == ["a>=1,<2", "b==1", "c"]
    assert found.constraints == ["d<3"]


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ("-r gone.txt", "more.txt: line 1 includes requirements/gone.txt, which is not there"),
        ("\n-r common.txt", "more.txt: line 2: its includes never end"),
        ("-r https://a.example/r.txt", "includes a URL"),
        ("a = 1", "more.txt: line 1 is not a requirement"),
        ("-e .", "more.txt: line 1 is not a requirement"),
        ("--no-such-option", "more.txt: line 1 is not a requirement"),
    ],
)
def test_a_bad_line_is_named(read, more, message):
    with pytest.raises(UsageError, match=message):
        read("-r more.txt", more=more)


def test_another_encoding_is_named(tmp_path):
    (tmp_path / "requirements-common.txt").write_bytes(b"a\n# caf\xe9\n")
    with pytest.raises(UsageError, match=r"requirements-common\.txt: line 2 is not UTF-8"):
        vllm_requirements(tmp_path, str(tmp_path))
