import pytest

from unit.patching.made_up_releases import CORE, diff, exporter, publish_releases, release, write
from vllm_kiln._util.files import file_sha256
from vllm_kiln_plugin.source_patches.patch_files import load_patch
from vllm_kiln_plugin.source_patches.trees import Tree, apply_patch


@pytest.fixture
def export(kiln, images, site_mirror, tmp_path):
    publish_releases(site_mirror)
    return exporter(kiln, images, tmp_path)


def test_the_export_turns_the_release_into_the_tree(export, tmp_path):
    edits = {
        "vllm/core.py": CORE.replace("pass\n", "return"),
        "vllm/old.py": None,
        "vllm/empty.py": None,
        "vllm/new/__init__.py": "",
        "vllm/new/notes.txt": "-- caf\xe9\n\x0c\n\n",
        "vllm/dos.txt": "a\r\nc\r\nb\r\n",
        "vllm/a b.json": "[]\n",
    }
    products = {"vllm/_version.py": "v = 2\n", "vllm/_C.abi3.so": "\0", "vllm/__pycache__/x.pyc": "\0"}
    outcome = export(edits | products | {"setup.py": "changed", "csrc/new.cu": "", "PKG-INFO": None})
    assert outcome.code == 0
    assert 'patches = ["patches/vllm-tree.patch"]' in outcome.out
    assert "outside vllm/: csrc/new.cu, setup.py\n" in outcome.err

    patch = load_patch(export.file)
    released = write(tmp_path / "released", release(CORE))
    patched = Tree(released / "vllm")
    apply_patch(patch, patched)
    assert patch.versions == "==1.0"
    assert patch.paths == sorted(edits)
    for path, text in edits.items():
        assert patched.sha256(path) == (None if text is None else file_sha256(export.tree / path))


def test_check_notices_drift_and_a_new_export_keeps_the_header(export):
    assert export({}, "--check").code == 0
    assert export({}).code == 0
    assert not export.file.exists()
    assert export({"vllm/old.py": "a = 2"}, "--check").code == 4
    assert not export.file.exists()
    export({})
    export.file.write_text(export.file.read_text().replace("The changes in", "Ours, in"))
    assert export({}, "--check").code == 0
    assert export({"vllm/old.py": "a = 3"}, "--check").code == 4
    assert export({}, version="1.1").code == 0
    patch = load_patch(export.file)
    assert patch.versions == "==1.1"
    assert patch.reason[:4] == "Ours"
    assert "+a = 3" in patch.text
    assert "only its header" in export({"vllm/old.py": "a = 1"}).out
    assert "Ours" in export.file.read_text()


@pytest.mark.parametrize(
    ("edits", "message"),
    [
        ({"vllm/logo.png": "\0"}, "cannot contain the change to vllm/logo.png"),
        ({"vllm/dos.txt": "a\nc\n"}, "cannot contain the change to vllm/dos.txt"),
        ({"vllm/core.py": "def ("}, "would no longer compile"),
    ],
)
def test_an_export_that_would_not_give_the_tree_is_refused(export, edits, message):
    outcome = export(edits)
    assert outcome.code == 4
    assert not export.file.exists()
    assert message in outcome.err


def test_export_overwrites_nothing_of_the_users(export, kiln, tmp_path):
    write(export.file.parent, {export.file.name: diff()})
    assert export({"vllm/old.py": "a = 2"}).code == 2
    assert export.file.read_text() == diff()
    assert "not a vLLM tree" in export({}, "--vllm-source", tmp_path).err
    assert "not built from a tracked tree" in kiln("patches", "export", "--device", "cpu").err
