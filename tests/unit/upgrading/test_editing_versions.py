import pytest

from vllm_kiln.errors import UsageError
from vllm_kiln.upgrading.editing import content_of, with_version, written

TOP = '# Ours: 0.1\nextends = "cpu"\n'
STEPS = '\n[[steps]]\npackage = "a"\n\n[env]\nA = "0.1"\n\n[[steps]]\npackage = "b"\n'
FORMS = {
    "table": ('\n[ vllm ]  # Why.\n  version  =  "0.1"   # Kept.\n', None),
    "dotted": ("vllm.patches = []\nenv.A = 'x'\nvllm . version='0.1'\n", None),
    "inline": ('vllm = {version="0.1",  patches = [] } # Kept.\n', None),
    "quoted": ('["vllm"]\n"version" = "0.1"', None),
    "after its subtable": ('[vllm.build_env]\nA = "b"\n[serve]\nargs = []\n[vllm]\nversion = "0.1"\n', None),
    "inherited": ("", '\n[vllm]\nversion = "0.2"\n'),
    "inherited, no last newline": ("# End", '# End\n\n[vllm]\nversion = "0.2"\n'),
    "inherited, table": (
        "[vllm]\npatches = []\n\n[serve]\nargs = []\n",
        '[vllm]\npatches = []\nversion = "0.2"\n\n[serve]\nargs = []\n',
    ),
    "inherited, dotted": (
        "vllm.patches = []\n\n[serve]\nargs = []\n",
        'vllm.patches = []\nvllm.version = "0.2"\n\n[serve]\nargs = []\n',
    ),
    "inherited, dotted twice": (
        "vllm.patches = []\nvllm.source = 'sdist'\n",
        "vllm.patches = []\nvllm.version = \"0.2\"\nvllm.source = 'sdist'\n",
    ),
    "inherited, inline": ("vllm = { patches = [] }\n", 'vllm = { patches = [], version = "0.2"}\n'),
    "inherited, subtable": (
        '[vllm.build_env]\nA = "b"\n',
        '[vllm]\nversion = "0.2"\n\n[vllm.build_env]\nA = "b"\n',
    ),
    "steps apart": ('vllm.version = "0.1"\n' + STEPS, 'vllm.version = "0.2"\n' + STEPS),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("mark", "ending", "encoding"),
    [("", "\n", "utf-8"), ("\ufeff", "\r\n", "utf-8"), ("\ufeff", "\r\n", "utf-16-le"), ("", "\r", "utf-8")],
)
def test_only_the_version_changes(form, mark, ending, encoding):
    before, after = FORMS[form]
    texts = (before, after or before.replace("0.1", "0.2"))
    typed, wanted = ((mark + TOP + text).replace("\n", ending).encode(encoding) for text in texts)
    assert with_version(typed, "0.2", "device.toml") == wanted


def test_mixed_line_endings_stay_mixed():
    typed = b'extends = "cpu"\n[vllm]\r\nversion = "0.1"\r\npatches = []\n'
    assert with_version(typed, "0.2", "device.toml") == typed.replace(b"0.1", b"0.2")


@pytest.fixture
def files(tmp_path):
    (tmp_path / "real").write_bytes(b"old")
    (tmp_path / "real").chmod(0o640)
    (tmp_path / "link").symlink_to("real")
    return {tmp_path / "lock": b"locked", tmp_path / "link": b"new"}


def contents(files):
    return {path: content_of(path) for path in files}


def test_a_link_and_a_mode_survive(files, tmp_path):
    with written(files, contents(files)):
        pass
    assert contents(files) == files
    assert (tmp_path / "link").is_symlink()
    assert (tmp_path / "real").stat().st_mode & 0o777 == 0o640


def test_an_interrupt_puts_every_file_back(files, tmp_path):
    with pytest.raises(KeyboardInterrupt), written(files, contents(files)):
        raise KeyboardInterrupt
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"real": b"old", "link": b"old"}


def test_an_edit_made_meanwhile_is_not_lost(files, tmp_path):
    earlier = contents(files)
    (tmp_path / "real").write_bytes(b"mine")
    with pytest.raises(UsageError, match="changed in the meantime"), written(files, earlier):
        pass
    assert list(contents(files).values()) == [None, b"mine"]
