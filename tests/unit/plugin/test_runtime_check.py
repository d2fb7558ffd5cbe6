import pytest

from vllm_kiln_plugin.runtime.check import check_declaration
from vllm_kiln_plugin.runtime.declarations import built_in_files, read_declaration
from vllm_kiln_plugin.runtime.errors import DeclarationError

BASELINE = "class Engine:\n def step(self, n): return n + 1"
STEP = '\n@patch.wrap("pkg.core:Engine.step", signature="(self, n)")\ndef step(): pass'


def declare(folder, text):
    (folder / "my_fix.py").write_text(text)
    return read_declaration(folder / "my_fix.py")


@pytest.mark.parametrize(
    ("core", "status", "fails", "detail"),
    [
        (
            "class Engine:\n def step(self, n: int):\n  'Doc'\n  return (n+1)  # one",
            "changed",
            False,
            "n: int",
        ),
        ("class Engine:\n def step(self, n):\n  'Doc'\n  return (n+1)  # one", "ok", False, "as declared"),
        (BASELINE.replace("1", "2"), "changed", False, "+    return n + 2"),
        (BASELINE.replace("n)", "n, fast=0)"), "changed", True, "(self, n, fast)"),
        ("class Engine: pass", "missing", True, "pkg.core:Engine.step is missing"),
        ("from .core import Engine", "missing", True, "is missing"),
        ("from .moved import Engine", "ok", False, "as declared"),
        ("from . import moved\nclass Engine(moved.Engine): pass", "ok", False, "as declared"),
        (
            "from other import Base\nclass Engine(Base): pass",
            "ok",
            False,
            "checked when the patch is applied",
        ),
    ],
)
def test_a_release_is_judged_by_its_syntax(tmp_path, core, status, fails, detail):
    for name, text in {
        "old/core": BASELINE,
        "new/core": core,
        "new/moved": BASELINE,
        "new/__init__": "",
    }.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / f"{name}.py").write_text(text)
    declared = declare(tmp_path, "patch = PatchSet()" + STEP)
    found = check_declaration(declared, {"pkg": (tmp_path / "new", "1")}, {"pkg": tmp_path / "old"})
    assert found["id"] == "my-fix"
    assert found["status"] == status
    assert found["fails_build"] == fails
    assert detail in found["detail"]


@pytest.mark.parametrize(("vllm", "fails"), [("0.11.0+cpu", True), ("0.12.0", False)])
def test_an_absent_vendor_package_matters_only_in_range(tmp_path, vllm, fails):
    declared = declare(tmp_path, 'patch = PatchSet(versions={"vllm": "==0.11.0"})' + STEP)
    found = check_declaration(declared, {"vllm": (tmp_path, vllm)}, inherited=True)
    assert found["status"] == "missing"
    assert found["in_range"] == fails
    assert found["fails_build"] == fails


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("def (", "not valid Python"),
        ("x = 1", "needs one `patch = PatchSet"),
        ("patch = PatchSet()", "changes nothing"),
        ("patch = PatchSet(reason=WHY)" + STEP, "`reason` as a literal"),
        ("patch = PatchSet(version='1')" + STEP, "only these keywords"),
        ("patch = PatchSet(processes='worker')" + STEP, "a list of strings"),
        ("patch = PatchSet(processes=['gpu'])" + STEP, "'gpu' is not a process"),
        ("patch = PatchSet(versions={'vllm': '0.1'})" + STEP, "is not a range"),
        ("patch = PatchSet()" + STEP.replace(":Engine", ".Engine"), "not of the form"),
        ("patch = PatchSet()" + STEP.replace("(self, n)", "self"), "not a signature"),
        ("patch = PatchSet()\nif x: patch.wrap('a:b')(f)", "must decorate a top-level function"),
    ],
)
def test_a_malformed_file_is_explained(tmp_path, text, message):
    with pytest.raises(DeclarationError, match=f"my_fix.py.*{message}"):
        declare(tmp_path, text)


@pytest.mark.parametrize("name", built_in_files())
def test_built_in_patches_say_why_and_until_when(name):
    declared = read_declaration(built_in_files()[name])
    assert all([declared.reason, declared.remove_when, declared.upstream, declared.versions])
