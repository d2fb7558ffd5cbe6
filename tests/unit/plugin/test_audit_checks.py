import hashlib
import json
import py_compile
import sys
from types import SimpleNamespace

import pytest

from vllm_kiln_plugin.audit import checks, files
from vllm_kiln_plugin.audit.image import Image
from vllm_kiln_plugin.runtime.installing import install

SPEC = {
    "vllm": {"version": "0.32.0", "local_version": "cpu", "patches": ["fix"]},
    "python": {"exclude": ["triton"], "forbidden": ["nvidia-*"], "protected": ["torch"]},
    "serve": {"user": "10001:10001"},
}
ENTRY_POINTS = "[vllm.platform_plugins]\nkiln_portable = vllm_kiln_plugin.portable:platform"


def package(name, version, *needs):
    lines = [f"Name: {name}", f"Version: {version}", *(f"Requires-Dist: {need}" for need in needs)]
    return {f"site/{name}-0.dist-info/METADATA": "\n".join(lines)}


def stored(name, **content):
    return {f"kiln/{name}.json": json.dumps({"format": 1, **content})}


def write(root, tree):
    for name, text in tree.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).unlink() if text is None else (root / name).write_text(text)


@pytest.fixture
def audit(tmp_path, monkeypatch):
    torch = {"version": "2", "files": {str(tmp_path / "site/torch.so"): hashlib.sha256(b"so").hexdigest()}}
    write(
        tmp_path,
        package("vllm", "0.32.0+cpu", "Torch[fast]>=2", "triton", "absent; extra == 'audio'")
        | package("torch", "2")
        | package("vllm_kiln_plugin", "1")
        | stored("device", spec=SPEC)
        | stored("protected", packages={"torch": torch})
        | stored("installed/base", packages={"torch": "1"})
        | stored("installed/dependencies", packages={"torch": "2.0"})
        | stored("installed/vllm", packages={"vllm": "0.32.0+cpu"})
        | {"site/vllm_kiln_plugin-0.dist-info/entry_points.txt": ENTRY_POINTS}
        | {"site/vllm_kiln_plugin.pth": "import vllm_kiln_plugin.startup\n", "site/torch.so": "so"}
        | {"site/vllm/__init__.py": "", "site/vllm_kiln_plugin/__init__.py": ""},
    )
    monkeypatch.setattr("sys.pycache_prefix", None)
    for source in tmp_path.glob("site/*/*.py"):
        py_compile.compile(str(source), invalidation_mode=py_compile.PycInvalidationMode.TIMESTAMP)

    def failures(changes, uid=10001, patches=(("fix", "applied"),), patched=()):
        write(tmp_path, changes)
        results = [SimpleNamespace(id=name, status=status, detail="undone") for name, status in patches]
        monkeypatch.setattr(files.record, "verify", lambda home: results)
        monkeypatch.setattr(files.record, "patched_files", lambda home: {str(tmp_path / p) for p in patched})
        found = checks.run(Image(tmp_path / "kiln", [str(tmp_path / "site")], tmp_path, tmp_path, uid))
        return {check["name"]: check["detail"] for check in found if check["status"] != "passed"}

    return failures


def test_a_sound_image_passes(audit):
    assert audit({}) == {}
    assert audit(package("torch", "2", "x") | {"site/torch-0.dist-info/INSTALLER": "conda\n"}) == {}
    assert audit({"site/torch.so": "patched"}, patched=["site/torch.so"]) == {}


@pytest.mark.parametrize(
    ("changes", "check", "detail"),
    [
        (package("vllm", "0.32.0"), "vllm", "0.32.0+cpu, but 0.32.0"),
        ({"kiln/device.json": "{"}, "vllm", "cannot read"),
        (package("extra", "1"), "packages", "extra 1 is not in the lock"),
        (package("torch", "3"), "packages", "torch is 3"),
        (stored("installed/base", packages={"gone": "1"}), "packages", "gone 1 is missing"),
        ({"site/torch-9.dist-info/METADATA": "Name: torch\nVersion: 9"}, "packages", "more than once"),
        (package("nvidia_x", "1") | package("torch", "2", "nvidia-x"), "forbidden", "required by torch"),
        ({"site/torch.so": "other"}, "protected", "torch.so"),
        ({"site/torch.so": None}, "protected", "torch.so"),
        (package("torch", "3"), "protected", "replaced by 3"),
        (stored("protected", packages={}), "protected", "no files"),
        (package("torch", "1"), "requirements", "vllm needs torch>=2, but 1"),
        (package("torch", "2", "x; extra == 'fast'"), "requirements", "torch needs x"),
        ({"site/vllm_kiln_plugin.pth": None}, "plugin", ".pth"),
        ({"site/vllm_kiln_plugin-0.dist-info/entry_points.txt": ""}, "plugin", "entry point"),
        ({"home/kiln/.cache/uv/x": ""}, "hygiene", ".cache/uv"),
        ({"var/cache/apt/archives/x.deb": ""}, "hygiene", "apt/archives"),
        ({"site/vllm/new.py": ""}, "hygiene", "new.py"),
        ({"site/vllm/__init__.py": "patched = 1"}, "hygiene", "outdated bytecode"),
    ],
)
def test_each_fault_is_named(audit, changes, check, detail):
    assert detail in audit(changes)[check]


def test_root_and_bad_patches_are_named(audit):
    assert "runs as root" in audit({}, uid=0)["hygiene"]
    assert audit({}, patches=[]) == {"source-patches": "fix is not recorded"}
    assert audit({}, patches=[("fix", "failed")]) == {"source-patches": "fix: undone"}


def test_runtime_patches_are_checked_against_the_installed_files(audit, tmp_path, monkeypatch):
    hook = 'patch = PatchSet()\n@patch.wrap("audited_kit:step", signature="(x)")\ndef step(original, x): ...'
    spec = SPEC | {"vllm": SPEC["vllm"] | {"patches": ["fix", "hook"]}}
    device = stored("device", spec=spec, source_patches=["fix"], runtime_patches=["hook"])
    kit = "site/audited_kit/__init__.py"
    assert audit(device | {"hook.py": hook, kit: "def step(x): ..."}) == {
        "runtime-patches": "hook is not installed"
    }
    monkeypatch.setattr("sys.path", [*sys.path, str(tmp_path / "site")])
    install([str(tmp_path / "hook.py")], [], {}, tmp_path / "kiln")
    assert audit({}) == {}
    assert "has the signature (x, y)" in audit({kit: "def step(x, y): ..."})["runtime-patches"]
    assert "audited_kit:step is missing" in audit({kit: ""})["runtime-patches"]
