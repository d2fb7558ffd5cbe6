import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from support.mirror import Mirror, tarball, wheel
from support.site import cache_folder
from vllm_kiln._util.files import file_sha256, source_files
from vllm_kiln._util.platforms import parse_platform
from vllm_kiln.downloads.store import LockedFile
from vllm_kiln.locking.device_locks import lock_inputs
from vllm_kiln.locking.lock_file import BaseContents, Lock, lock_text
from vllm_kiln_plugin.source_patches.patch_files import load_patch
from vllm_kiln_plugin.source_patches.trees import Tree, apply_patch

CORE = (
    "def step(x):\n    a = 0\n    b = 1\n    c = 2\n    d = 3\n    return x + 1\n\n\ndef stop():\n    pass\n"
)
RELEASES = {
    "1.0": CORE,
    "1.1": CORE.replace("a = 0", "a = (0)  # note"),
    "1.2": CORE.replace("a = 0", "a = 7"),
    "1.3": CORE.replace("x + 1", "x + 2"),
    "1.4": CORE.replace("x + 1", "y").replace("step(x)", "step(y)"),
    "1.5": None,
    "2.0": CORE.replace("x + 1", "x * 9"),
    "3.0rc1": CORE,
}
DEVICE = 'base.conda = ["python 3.12.*"]\nvllm.version = "1.0"\n'


def diff(package="vllm", versions=">=1,<2"):
    return (
        f"Versions: {versions}\nReason: Off by one.\n\n--- a/{package}/core.py\n+++ b/{package}/core.py\n"
        "@@ -5,3 +5,3 @@\n     d = 3\n-    return x + 1\n+    return x + 2\n \n"
    )


def hook(*packages, versions=None):
    steps = "".join(
        f'@patch.wrap("{name}.core:step", signature="(x)")\ndef step_{name}(original, x): ...\n'
        for name in packages
    )
    declaration = f"patch = PatchSet(reason='Why.', versions={versions or {}})"
    return f"from vllm_kiln_plugin.runtime import PatchSet\n{declaration}\n{steps}"


def release(core):
    files = {
        "setup.py": "",
        "requirements/common.txt": "",
        "PKG-INFO": "",
        "vllm/__init__.py": "",
        "vllm/_version.py": "v = 1\n",
    }
    files |= {
        "vllm/old.py": "a = 1",
        "vllm/v1/__init__.py": "",
        "vllm/empty.py": "",
        "vllm/dos.txt": "a\r\nb\r\n",
        "vllm/a b.json": "{}\n",
    }
    return files | ({"vllm/core.py": core} if core else {})


@pytest.fixture
def mirror(tmp_path):
    mirror = Mirror(tmp_path)
    for version, core in RELEASES.items():
        files = {f"vllm-{version}/{path}": text for path, text in release(core).items()}
        mirror.publish((f"vllm-{version}.tar.gz", tarball(files, "gz")))
        mirror.publish(
            wheel("vendor-kit", version, files={"vendor_kit/core.py": core or "", "vendor_kit/k.so": ""})
        )
    site = f'ca_bundle = "{mirror.ca}"\n[mirrors]\npython = "{mirror.index}"\nconda = "{mirror.channel}"\n'
    Path(os.environ["KILN_CONFIG"]).write_text(site)
    yield mirror
    mirror.close()


@pytest.fixture
def check(kiln, images, mirror):
    def run(patches, *words, more="", device="d"):
        images.add("d", f"{DEVICE}vllm.patches = {list(patches)}\n{more}", patches)
        outcome = kiln("patches", "check", "--images", images, "--device", device, "--json", *words)
        outcome.found = json.loads(outcome.out)["patches"] if outcome.out else []
        outcome.statuses = [found["status"] for found in outcome.found]
        return outcome

    return run


@pytest.mark.parametrize(
    ("version", "statuses", "code"),
    [
        ("1.1", ["ok", "ok"], 0),
        ("1.2", ["changed", "changed"], 0),
        ("1.3", ["upstream", "changed"], 4),
        ("1.4", ["conflict", "changed"], 4),
        ("1.5", ["missing", "missing"], 4),
    ],
)
def test_both_kinds_are_judged(check, version, statuses, code):
    outcome = check({"fix.patch": diff(), "hook.py": hook("vllm")}, "--vllm", version)
    assert (outcome.statuses, outcome.code) == (statuses, code)
    assert all(("a = 7" in found["detail"]) == (version == "1.2") for found in outcome.found)


def test_out_of_range_fails_only_the_device_that_owns_the_patch(check, images):
    images.add("child", 'extends = "d"')
    for device, code in (("d", 4), ("child", 0)):
        outcome = check({"fix.patch": diff()}, "--vllm", "latest", device=device)
        assert (outcome.code, outcome.statuses, outcome.found[0]["in_range"]) == (code, ["conflict"], False)
        assert json.loads(outcome.out)["versions"] == {"vllm": "2.0"}


def test_a_second_check_needs_no_index_and_no_archive_is_kept(check, mirror):
    patches = {"fix.patch": diff(), "kit.patch": diff("vendor_kit", "<1.2")}
    first = check(patches, "--vllm", "1.2")
    mirror.files.clear()
    mirror.dates.clear()
    assert (check(patches, "--vllm", "1.2").out, first.statuses) == (first.out, ["changed", "ok"])
    assert json.loads(first.out)["versions"]["vendor_kit"] == "1.1"
    assert not [
        name for name in source_files(cache_folder()) if name.endswith((".so", ".gz", ".whl", "setup.py"))
    ]
    assert not source_files(cache_folder("downloads"))


def test_cached_releases_stand_in_when_the_index_is_out_of_reach(check, mirror):
    patches = {"fix.patch": diff(), "kit.patch": diff("vendor_kit", "<1.2")}
    first = check(patches)
    Path(os.environ["KILN_CONFIG"]).write_text(
        f'ca_bundle = "{mirror.ca}"\nmirrors.python = "https://{mirror.host}/simple"'
    )
    assert (check(patches).out, first.statuses) == (first.out, ["ok", "ok"])
    outcome = check({"kit.patch": diff("vendor_kit", ">=2")})
    assert (outcome.code, outcome.found[0]["read"]) == (3, False)


def test_a_damaged_download_is_not_cached(check, mirror):
    mirror.damaged.add("vllm-1.0.tar.gz")
    assert check({"fix.patch": diff()}).code == 3
    mirror.damaged.clear()
    assert check({"fix.patch": diff()}).statuses == ["ok"]


def test_another_package_is_read_at_the_pinned_or_chosen_version(check):
    patches, pin = {"kit.patch": diff("vendor_kit")}, 'python.packages = ["vendor-kit==1.0"]'
    assert check(patches, more=pin).statuses == ["ok"]
    assert check(patches, "--package", "Vendor-Kit==1.2", more=pin).statuses == ["changed"]


def test_torch_comes_from_the_locked_conda_package(check, images, mirror, tmp_path):
    file = "pytorch-1.3-0.tar.bz2"
    mirror.files[file] = tarball({"lib/python3.12/site-packages/torch/core.py": RELEASES["1.3"]})
    (tmp_path / file).write_bytes(mirror.files[file])
    conda = LockedFile(
        name="pytorch", version="1.3", file=f"noarch/{file}", sha256=file_sha256(tmp_path / file)
    )
    folder, platform = images.add("d", DEVICE), parse_platform(None)
    base = BaseContents(python="3.12", glibc="2.36", packages={"torch": "1.3"})
    lock = Lock(inputs=lock_inputs(images.load("d"), platform), base=base, conda=[conda])
    (folder / f"linux-{platform.architecture}.lock").write_text(lock_text(lock))

    images.add("child", 'extends = "d"')
    skipped = check({"hook.py": hook("torch", versions={"torch": ">=2"})}, device="child")
    assert (skipped.code, skipped.found[0]["read"], skipped.found[0]["in_range"]) == (0, False, False)
    assert not source_files(cache_folder("downloads"))
    assert check({"fix.patch": diff("torch")}).statuses == ["upstream"]


def test_paths_from_inside_vllm_are_checked_and_listed_as_vllms(check, kiln, images):
    inside = diff().replace("a/vllm/", "").replace("b/vllm/", "")
    assert check({"fix.patch": inside}).statuses == ["ok"]
    new_file = "--- /dev/null\n+++ b/v1/new.py\n@@ -0,0 +1 @@\n+A = 1\n"
    assert check({"fix.patch": new_file}).statuses == ["ok"]
    [listed] = json.loads(kiln("patches", "list", "--images", images, "--device", "d", "--json").out)[
        "patches"
    ]
    assert (listed["packages"], listed["targets"]) == (["vllm"], ["vllm/v1/new.py"])

    name, content = wheel("ours", "1", files={"v1/__init__.py": ""})
    images.add("d", "", {name: content})
    outcome = check({"fix.patch": new_file}, more=f'python.packages = ["{name}"]')
    assert "v1 was not read" in outcome.found[0]["detail"]


@pytest.mark.parametrize(
    ("package", "more", "code"),
    [
        ("vendor_kit", "", 4),
        ("other_name", 'python.packages = ["bundle"]', 0),
        ("nowhere", 'python.packages = ["bundle"]', 4),
        ("nowhere", 'steps = [{ script = "device.toml" }]', 0),
    ],
)
def test_a_package_that_the_image_will_not_hold_fails(check, kiln, images, mirror, package, more, code):
    mirror.publish_conda("python", "3.12.0")
    mirror.publish_conda("micromamba", "2.0.0")
    mirror.publish(wheel("uv", "0.13.0"))
    mirror.publish(wheel("bundle", "1", ["vendor-kit==1.0", "part"]))
    mirror.publish(wheel("part", "1", files={"other_name/core.py": CORE}))
    images.add("d", DEVICE)
    assert kiln("lock", "--images", images, "--device", "d").code == 0
    patches = {"fix.patch": diff(package, "<1.1"), "hook.py": hook(package, versions={package: "<1.1"})}
    outcome = check(patches, more=more)
    assert outcome.code == code
    assert [f"the package {package} is not there" in found["detail"] for found in outcome.found] == [
        code == 4
    ] * 2


def test_what_cannot_be_read_is_never_ok_and_hides_no_fault(check):
    patches = {"sdk.patch": diff("closed_sdk"), "hook.py": hook("vllm", "closed_sdk")}
    outcome = check(patches)
    assert (outcome.code, outcome.statuses) == (0, ["missing", "missing"])
    assert all(not found["read"] and "closed_sdk was not read" in found["detail"] for found in outcome.found)
    outcome = check(patches, "--vllm", "1.4", "--patch", "hook")
    assert (outcome.code, outcome.statuses) == (4, ["changed"])


@pytest.mark.parametrize(
    ("text", "words", "code", "message"),
    [
        (diff(), ["--vllm", "1.7"], 2, "nearest versions are 1.4, 1.5"),
        (diff(), ["--vllm", "../x"], 2, "not a version"),
        (diff(), ["--patch", "fox"], 2, "Did you mean 'fix'"),
        (diff(), ["--package", "vendor-kit"], 2, "each package once"),
        (diff(), ["--package", "other==1"], 2, "No patch of d concerns other"),
        (diff(), ["--vllm", "1.0", "--base-image", "x"], 2, "not allowed with"),
        (diff(), ["--base-image", "x"], 3, "No Docker engine"),
        (diff("vllm/.."), [], 2, "outside the package"),
        ("words", [], 2, "no unified diff"),
    ],
)
def test_bad_input_is_explained(check, text, words, code, message):
    outcome = check({"fix.patch": text}, *words)
    assert (outcome.code, outcome.out) == (code, "")
    assert message in outcome.err


def test_list_shows_both_kinds(kiln, images):
    patches = {"fix.patch": diff(), "my_hook.py": hook("vllm", versions={"vllm": "<2"})}
    images.add("d", f"{DEVICE}vllm.patches = {list(patches)}", patches)
    listed = json.loads(kiln("--images", images, "patches", "list", "--device", "d", "--json").out)["patches"]
    assert [(patch["id"], patch["kind"], patch["targets"], patch["versions"]) for patch in listed] == [
        ("fix", "source", ["vllm/core.py"], {"vllm": ">=1,<2"}),
        ("my-hook", "runtime", ["vllm.core:step"], {"vllm": "<2"}),
    ]
    text = kiln("patches", "--images", images, "list").out
    assert "Off by one." in text
    assert "cpu-slot-mapping (source patch)" in text


def test_built_in_patches_explain_themselves(kiln):
    patches = json.loads(kiln("patches", "list", "--json").out)["patches"]
    keys = ("targets", "versions", "reason", "remove_when", "upstream")
    assert {patch["kind"] for patch in patches} == {"source", "runtime"}
    assert [(patch["id"], key) for patch in patches for key in keys if not patch[key]] == []


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).unlink() if text is None else (root / name).write_bytes(text.encode("latin-1"))
    return root


@pytest.fixture
def export(kiln, images, mirror, tmp_path):
    tree = write(tmp_path / "tree", release(CORE))

    def run(edits, *words, version="1.0"):
        write(tree, edits)
        images.add("d", DEVICE.replace("1.0", version) + f'vllm.source = {{ path = "{tree}" }}')
        return kiln("patches", "export", "--images", images, "--device", "d", *words)

    run.tree, run.file = tree, images.path / "d/patches/vllm-tree.patch"
    return run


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

    patch, released = load_patch(export.file), write(tmp_path / "released", release(CORE))
    patched = Tree(released / "vllm")
    apply_patch(patch, patched)
    assert (patch.versions, patch.paths) == ("==1.0", sorted(edits))
    for path, text in edits.items():
        assert patched.sha256(path) == (None if text is None else file_sha256(export.tree / path))


def test_git_can_apply_the_export(export, tmp_path):
    export({"vllm/old.py": "a = 2", "vllm/empty.py": None, "vllm/new.py": "", "vllm/a b.json": "[]\n"})
    released = write(tmp_path / "released", release(CORE))
    subprocess.run([shutil.which("git"), "apply", export.file], cwd=released, check=True)
    made, wanted = ({n: p.read_bytes() for n, p in source_files(r).items()} for r in (released, export.tree))
    assert made == wanted


def test_check_notices_drift_and_a_new_export_keeps_the_header(export):
    assert (export({}, "--check").code, export({}).code, export.file.exists()) == (0, 0, False)
    assert (export({"vllm/old.py": "a = 2"}, "--check").code, export.file.exists()) == (4, False)
    export({})
    export.file.write_text(export.file.read_text().replace("The changes in", "Ours, in"))
    assert export({}, "--check").code == 0
    assert export({"vllm/old.py": "a = 3"}, "--check").code == 4
    assert export({}, version="1.1").code == 0
    patch = load_patch(export.file)
    assert (patch.versions, patch.reason[:4], "+a = 3" in patch.text) == ("==1.1", "Ours", True)
    assert "only its header" in export({"vllm/old.py": "a = 1"}).out
    assert "Ours" in export.file.read_text()


@pytest.mark.parametrize(
    ("edits", "message"),
    [
        ({"vllm/logo.png": "\0"}, "cannot hold the change to vllm/logo.png"),
        ({"vllm/dos.txt": "a\nc\n"}, "cannot hold the change to vllm/dos.txt"),
        ({"vllm/core.py": "def ("}, "would no longer compile"),
    ],
)
def test_an_export_that_would_not_give_the_tree_is_refused(export, edits, message):
    outcome = export(edits)
    assert (outcome.code, export.file.exists()) == (4, False)
    assert message in outcome.err


def test_export_overwrites_nothing_of_the_users(export, kiln, tmp_path):
    write(export.file.parent, {export.file.name: diff()})
    assert (export({"vllm/old.py": "a = 2"}).code, export.file.read_text()) == (2, diff())
    assert "not a vLLM tree" in export({}, "--vllm-source", tmp_path).err
    assert "not built from a tracked tree" in kiln("patches", "export", "--device", "cpu").err
