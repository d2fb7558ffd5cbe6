import hashlib
import json
import os
import py_compile
import struct
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from support.cuda_wheels import linked_toolkit
from vllm_kiln_plugin.audit import checks, files
from vllm_kiln_plugin.audit.elf import read_elf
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


def device(rehearsal=False, vendor=False, **tables):
    spec = SPEC | {
        name: SPEC.get(name, {}) | keys if isinstance(keys, dict) else keys for name, keys in tables.items()
    }
    return stored("device", rehearsal=rehearsal, spec=spec | {"base": {"image": "theirs" if vendor else ""}})


def owning(name, contents):
    rows = [
        f"{path},sha256={hashlib.sha256(repr(data).encode()).hexdigest()},{len(data)}"
        for path, data in contents.items()
    ]
    return (
        package(name, "1")
        | {f"site/{name}-0.dist-info/RECORD": "\n".join(rows)}
        | {f"site/{path}": data for path, data in contents.items()}
    )


def library(*needed, rpath="", runpath="", machine=None):
    strings, tags = b"\0", struct.pack("<qQ", 5, 0x1000 + 176)
    for tag, text in [*((1, name) for name in needed), (15, rpath), (29, runpath)]:
        if text:
            tags += struct.pack("<qQ", tag, len(strings))
            strings += text.encode() + b"\0"
    machine = machine or struct.unpack_from("<H", Path(sys.executable).read_bytes(), 18)[0]
    header = struct.pack("<6s12xH12xQ14xHH6x", b"\x7fELF\2\1", machine, 64, 56, 2)
    load = struct.pack("<I4xQQ8xQ16x", 1, 0, 0x1000, 176 + len(strings))
    dynamic = struct.pack("<I4xQQ8xQ16x", 2, 176 + len(strings), 0, len(tags))
    return header + load + dynamic + strings + tags


def write(root, tree):
    for name, text in tree.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        content = text.encode() if isinstance(text, str) else text
        (root / name).unlink() if text is None else (root / name).write_bytes(content)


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

    def failures(changes, uid=10001, patches=(("fix", "applied"),), patched=(), **environment):
        write(tmp_path, changes)
        results = [SimpleNamespace(id=name, status=status, detail="undone") for name, status in patches]
        monkeypatch.setattr(files.record, "verify", lambda home: results)
        monkeypatch.setattr(files.record, "patched_files", lambda home: {str(tmp_path / p) for p in patched})
        folders = [str(tmp_path / "site"), str(tmp_path / "on-path")]
        found = checks.run(Image(tmp_path / "kiln", folders, tmp_path, tmp_path, uid, environment, tmp_path))
        failures.skipped = {check["name"] for check in found if check["status"] == "skipped"}
        failures.details = {check["name"]: check["detail"] for check in found}
        return {check["name"]: check["detail"] for check in found if check["status"] == "failed"}

    return failures


def test_a_sound_image_passes(audit):
    assert audit({}) == {}
    assert audit(package("torch", "2", "x") | {"site/torch-0.dist-info/INSTALLER": "conda\n"}) == {}
    assert audit({"site/torch.so": "patched"}, patched=["site/torch.so"]) == {}


def test_only_a_patch_may_change_the_record_of_a_protected_package(audit, tmp_path):
    names = ("site/torch.so", "site/torch-0.dist-info/RECORD")
    torch = {
        "version": "2",
        "files": {str(tmp_path / name): hashlib.sha256(b"so").hexdigest() for name in names},
    }
    assert "RECORD" in audit(stored("protected", packages={"torch": torch}) | {names[1]: "new"})["protected"]
    assert audit({names[0]: "patched"}, patched=names[:1]) == {}


def test_a_check_with_nothing_to_look_at_is_skipped(audit):
    assert audit(owning("vllm_kiln_plugin", {"vllm/_C.so": library()})) == {}
    assert audit.skipped == {"runtime-patches", "added-plugins"}
    assert audit({}, patches=[("fix", "out-of-range")]) == {}
    assert audit.skipped == {"source-patches", "runtime-patches", "added-plugins"}
    assert audit.details["source-patches"] == "fix: out-of-range"
    bare = (
        device(vllm={"patches": []}, python={"forbidden": [], "protected": []})
        | stored("protected", packages={})
        | package("vllm", "0.32.0+cpu")
        | {"site/vllm/_C.so": None, "site/vllm_kiln_plugin-0.dist-info/RECORD": None}
    )
    assert audit(bare) == {}
    assert set(audit.details) - audit.skipped == {"vllm", "packages", "plugin", "hygiene"}
    assert all(audit.details.values())


def test_a_package_that_compiles_on_first_use_needs_its_compiler(audit, tmp_path):
    def gap(changes=None, **environment):
        return audit(changes or {}, **environment).get("run-time", "")

    assert not gap({"site/flashinfer/__init__.py": "", "site/vllm/third_party/deep_gemm/x": ""})
    assert "FlashInfer's sampler compiles on first use" in gap(device(hardware={"gpus": True}))
    assert not gap(VLLM_USE_FLASHINFER_SAMPLER="0")
    assert all(name in audit.details["run-time"] for name in ("FlashInfer's attention", "DeepGEMM"))
    assert not gap({"site/vllm/envs.py": "    VLLM_USE_FLASHINFER_SAMPLER: bool | None = None\n"})
    assert gap(VLLM_USE_FLASHINFER_SAMPLER="1")
    assert gap({"site/vllm/envs.py": "    VLLM_USE_FLASHINFER_SAMPLER: bool = True\n", "kit/bin/nvcc": ""})
    (tmp_path / "kit/bin/nvcc").chmod(0o755)
    assert "first use" not in gap(CUDA_HOME=f"{tmp_path}/kit")
    assert "first use" not in gap(PATH=f"{tmp_path}/kit/bin")
    assert "first use" in gap(CUDA_HOME=f"{tmp_path}/gone", PATH=f"{tmp_path}/kit/bin")
    assert not gap(package("flashinfer_jit_cache", "1"))


@pytest.fixture
def with_toolkit(audit, tmp_path):
    """Audits a toolkit that the script of `cuda` has laid out. g++ stands in for nvcc, and the linker is real."""
    write(tmp_path, device(hardware={"gpus": True}) | package("nvidia_cuda_nvcc", "13.0"))
    home = linked_toolkit(tmp_path)
    return lambda changes: audit(changes, CUDA_HOME=str(home), PATH=os.defpath)


def test_the_toolkit_compiles_and_links_a_kernel(audit, with_toolkit):
    assert "run-time" not in with_toolkit({})
    assert "cuda/bin/nvcc compiled a kernel, and it was linked" in audit.details["run-time"]


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"cuda/bin/nvcc": None}, "cuda has no bin/nvcc"),
        ({"cuda/include/cuda/std/version": "#error another version"}, "#error another version"),
        ({"cuda/lib64/libcudart.so": None}, "cannot find -lcudart"),
        ({"cuda/lib64/stubs/libcuda.so": "/* empty */"}, "cannot be linked"),
    ],
)
def test_a_broken_toolkit_fails(with_toolkit, changes, cause):
    assert cause in with_toolkit(changes)["run-time"]


def test_a_broken_toolkit_in_a_vendors_base_is_noted(audit, with_toolkit):
    on_their_base = device(vendor=True, hardware={"gpus": True})
    assert "run-time" not in with_toolkit(on_their_base | {"cuda/lib64/libcudart.so": None})
    assert "already so in the base: the CUDA toolkit is broken" in audit.details["run-time"]


@pytest.mark.parametrize("name", ["flashinfer-cubin", "flashinfer-jit-cache", "flashinfer-jit-cache-sm90a"])
def test_prebuilt_kernels_must_have_flashinfers_version(audit, name):
    assert "run-time" not in audit(
        package("flashinfer_python", "0.7.6.post1") | package(name, "0.7.6.post1+cu130")
    )
    assert f"ignores {name} 0.7.6+cu130" in audit(package(name, "0.7.6+cu130"))["run-time"]


def test_every_package_gives_way_to_a_pin_that_is_declared_as_a_conflict(audit):
    clash = package("torch", "2", "fsspec>=9") | package("fsspec", "1")
    pinned = {"packages": ["fsspec==1"], "conflicts": ["vllm needs fsspec"]}
    assert "needs fsspec>=9" in audit(clash | device(python={"packages": ["fsspec==1"]}))["requirements"]
    assert "requirements" not in audit(device(python=pinned))
    assert "torch 2 needs fsspec>=9" in audit.details["requirements"]
    assert "fsspec 1" not in audit(package("fsspec", "1", "absent"))["requirements"]


def test_an_image_of_another_builder_is_not_compared_with_records_that_it_lacks(audit):
    found = audit(
        stored("device", spec=SPEC, lent=True) | package("torch", "1") | {"kiln/protected.json": None}
    )
    assert list(found) == ["requirements"]
    assert "needs torch>=2" in found["requirements"]
    assert audit.skipped >= {"packages", "protected", "plugin", "hygiene"}


def test_only_condas_torch_meets_a_pin_with_the_cpu_label(audit):
    assert "needs torch==2+cpu" in audit(package("vllm", "0.32.0+cpu", "torch==2+cpu"))["requirements"]
    assert audit({"site/torch-0.dist-info/INSTALLER": "conda"}) == {}
    assert "needs torch==3+cpu" in audit(package("vllm", "0.32.0+cpu", "torch==3+cpu"))["requirements"]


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


def test_only_files_that_the_build_left_uncompiled_may_lack_bytecode(audit, tmp_path):
    skipped = [str(tmp_path / "site/vllm/rare.py")]
    record = stored("installed/vllm", packages={"vllm": "0.32.0+cpu"}, uncompiled=skipped)
    assert audit(record | {"site/vllm/rare.py": ""}) == {}
    assert audit({"site/vllm/usual.py": ""})["hygiene"].endswith(f"for {tmp_path}/site/vllm/usual.py")


def test_root_and_bad_patches_are_named(audit):
    assert "runs as root" in audit({}, uid=0)["hygiene"]
    assert audit({}, patches=[]) == {"source-patches": "fix is not recorded"}
    assert audit({}, patches=[("fix", "failed")]) == {"source-patches": "fix: undone"}


def test_runtime_patches_are_checked_against_the_installed_files(audit, tmp_path, monkeypatch):
    hook = 'patch = PatchSet()\n@patch.wrap("audited_kit:step", signature="(x)")\ndef step(original, x): ...'
    spec = SPEC | {"vllm": SPEC["vllm"] | {"patches": ["fix", "hook"]}}
    declared = stored("device", spec=spec, source_patches=["fix"], runtime_patches=["hook"])
    kit = "site/audited_kit/__init__.py"
    assert audit(declared | {"hook.py": hook, kit: "def step(x): ..."}) == {
        "runtime-patches": "hook is not installed"
    }
    library = [folder for folder in sys.path if "site-packages" not in folder]
    monkeypatch.setattr("sys.path", [*library, str(tmp_path / "site")])
    install([str(tmp_path / "hook.py")], [], {}, tmp_path / "kiln")
    assert audit({}) == {}
    assert "has the signature (x, y)" in audit({kit: "def step(x, y): ..."})["runtime-patches"]
    assert "audited_kit:step is missing" in audit({kit: ""})["runtime-patches"]


def test_what_a_vendor_shipped_is_noted_and_what_the_build_added_fails(audit, tmp_path):
    base = {"torch": "2", "vllm": "0.32.0+cpu", "nvidia-x": "1", "one": "1", "two": "1"}
    untidy = (
        owning("one", {"kit/a.py": "1"})
        | owning("two", {"kit/a.py": "2"})
        | package("nvidia_x", "1", "absent", "torch<2", "one<2", "more; extra == 'all'")
        | {"site/one-9.dist-info/METADATA": "Name: one\nVersion: 1.0", "root/.cache/pip/a/b": ""}
        | {"site/vllm/raw.py": "", "site/vllm/_C.so": library("libsdk.so")}
        | stored("installed/base", packages=base)
        | stored("base-caches", files={str(tmp_path / "root/.cache/pip/a/b"): 0})
        | stored("installed/dependencies", packages={})
        | stored("installed/vllm", packages={})
    )
    faults = {"packages": "more than once", "forbidden": "nvidia-x", "requirements": "torch<2"}
    faults |= {"overlaps": "kit/a.py", "run-time": "libsdk.so", "hygiene": ".cache/pip"}
    assert set(audit(untidy)) == set(faults)
    assert audit(device(vendor=True, serve={"user": "0:0"}), uid=0) == {}
    for check, fault in faults.items():
        assert fault in audit.details[check].partition("already so in the base")[2]

    write(tmp_path, {"root/.cache/pip/a/c": ""})
    added = (
        owning("nvidia_y", {"kit/a.py": "3"})
        | package("nvidia_y", "1", "nvidia-x[all]")
        | package("one", "2")
    )
    layer = stored("installed/dependencies", packages={"nvidia-y": "1", "one": "2"})
    failed = audit(added | layer | {"site/one-9.dist-info/METADATA": None})
    ours = {check: detail.partition("already so")[0] for check, detail in failed.items()}
    assert set(ours) == {"forbidden", "requirements", "overlaps", "hygiene"}
    assert "needs one<2" in ours["requirements"]
    assert "needs more" in ours["requirements"]
    assert "absent" not in ours["requirements"]


def test_a_cache_is_the_bases_by_the_record_and_not_by_its_time(audit, tmp_path):
    cached = tmp_path / "root/.cache/pip/a/b"
    write(tmp_path, device(vendor=True) | {"root/.cache/pip/a/b": "1"})
    assert audit({}) == {}, "a hotfix of an image that has no record"
    write(tmp_path, stored("base-caches", files={str(cached): 1}))
    os.utime(tmp_path / "kiln/installed/base.json", (1, 1))
    assert audit({}) == {}
    write(tmp_path, {"root/.cache/pip/a/b": "longer"})
    os.utime(cached, (0, 0))
    assert ".cache/pip" in audit({})["hygiene"]


def test_a_protected_package_that_a_vendors_base_lacks_may_be_installed(audit):
    assert audit(device(vendor=True, python={"protected": ["torch", "vllm"]})) == {}


@pytest.mark.parametrize("folder", ["on-path", "mapped"])
def test_an_editable_vllm_is_followed(audit, tmp_path, folder):
    (tmp_path / folder).mkdir()
    (tmp_path / "site/vllm").rename(tmp_path / folder / "vllm")
    finder = f"MAPPING: dict[str, str] = {{'vllm': '{tmp_path}/mapped/vllm'}}\nNAMESPACES = {{}}\n"
    assert audit({"site/__editable___vllm_finder.py": finder}) == {}
    assert "libgone.so" in audit({f"{folder}/vllm/_C.so": library("libgone.so")})["run-time"]


def test_a_declared_conflict_excuses_only_itself(audit):
    conflicts = device(python={"conflicts": ["VLLM needs tor*"]})
    assert audit(conflicts | package("vllm", "0.32.0+cpu", "torch==3")) == {}
    assert "vllm 0.32.0+cpu needs torch==3, but 2 is installed" in audit.details["requirements"]
    assert audit(package("vllm", "0.32.0+cpu", "other"))["requirements"].startswith("vllm needs other")
    assert "plugin needs torch==3" in audit(package("vllm_kiln_plugin", "1", "torch==3"))["requirements"]


@pytest.mark.parametrize(
    ("path", "first", "second", "fault"),
    [
        ("kit/core.py", "a = 1", "a = 2", True),
        ("kit/__init__.py", "a = 1", "a = 2", True),
        ("kit/core.py", "a = 1", "a = 1", False),
        ("kit/__init__.py", "", "# A namespace", False),
        ("kit/__init__.py", "", "__path__ = extend_path(__path__, __name__)", False),
        ("LICENSE", "MIT", "BSD", False),
        ("README.md", "One", "Two", False),
        ("build_backend.py", "a = 1", "a = 2", False),
    ],
)
def test_owners_of_one_file_are_both_named(audit, path, first, second, fault):
    detail = audit(owning("one", {path: first}) | owning("two", {path: second})).get("overlaps")
    assert detail == (f"one 1 and two 1 both own {path}, with different contents" if fault else None)


def test_libraries_are_found_as_the_loader_finds_them(audit, tmp_path):
    places = {"run": "near", "env": "env", "cache": "cached", "system": "usr/lib64"}
    tree = {f"{folder}/lib{name}.so": library() for name, folder in places.items()}
    tree |= owning("wheel", {"wheel/lib/libwheel.so.1": library(), "wheel/optional.so": library("libno.so")})
    tree["etc/ld.so.cache"] = f"glibc-ld.so.cache1.1\0{tmp_path}/cached/libcache.so\0"
    needed = [*(f"lib{name}.so" for name in places), "libwheel.so.1"]
    tree["site/vllm/_C.so"] = library(*needed, runpath="$ORIGIN/../../near")
    tree |= {"site/vllm/card.so": library("libno.so", machine=224), "site/vllm/cut.so": library("x")[:70]}
    assert audit(tree)["run-time"] == "vllm cannot find libenv.so (for _C.so)"
    path = {"LD_LIBRARY_PATH": f"/absent:{tmp_path}/env"}
    assert "run-time" not in audit({}, **path)
    # RUNPATH serves only the file that has it; RPATH also serves what that loads.
    deeper = {"near/librun.so": library("libdeep.so"), "near/libdeep.so": library()}
    assert audit(deeper, **path)["run-time"] == "vllm cannot find libdeep.so (for librun.so)"
    assert "run-time" not in audit({"site/vllm/_C.so": library("librun.so", rpath="${ORIGIN}/../../near")})


def added(contents):
    layer = stored("installed/dependencies", packages={"torch": "2.0", "kit": "1"})
    return owning("kit", {"kit/libsound.so": library(), **contents}) | layer


BROKEN = library("libgone.so.2")
TRY = "try:\n    from . import fast\nexcept ImportError:\n    {}\n"


@pytest.mark.parametrize(
    "contents",
    [
        {"kit/fast.abi3.so": BROKEN},
        {"kit/fast.abi3.so": BROKEN, "kit/__init__.py": "from .fast import run"},
        {"kit/fast.abi3.so": BROKEN, "kit/__init__.py": TRY.format("raise RuntimeError('Reinstall.')")},
        {"kit/fast.abi3.so": BROKEN, "kit/__init__.py": TRY.format("pass"), "kit/b.py": "import kit.fast"},
        {"kit/libfast.so": BROKEN, "kit/__init__.py": "load(here / 'libfast.so')"},
        {"kit/libsound.so": BROKEN},
    ],
)
def test_an_added_package_needs_its_libraries(audit, contents):
    assert audit(added(contents))["run-time"].startswith("kit cannot find libgone.so.2")


@pytest.mark.parametrize(
    "contents",
    [
        {
            "kit/fast.abi3.so": BROKEN,
            "kit/__init__.py": TRY.format("pass"),
            "kit/tests/a.py": "import kit.fast",
        },
        {"kit/libfast_12.so": BROKEN, "kit/__init__.py": "load(f'libfast_{version}.so')"},
    ],
)
def test_a_library_for_an_absent_back_end_is_only_noted(audit, contents):
    assert audit(added(contents)) == {}
    assert "optional, and cannot be loaded: kit's " in audit.details["run-time"]


def test_an_added_package_may_need_the_driver(audit):
    hardware = {"driver_libraries": ["libgone.so*"]}
    assert audit(added({"kit/fast.abi3.so": BROKEN}) | device(hardware=hardware)) == {}


def test_a_dependency_of_vllm_is_followed_only_if_the_device_names_it(audit):
    tree = added({"kit/fast.abi3.so": BROKEN}) | package("vllm", "0.32.0+cpu", "kit")
    assert audit(tree) == {}
    assert "run-time" in audit(device(python={"packages": ["Kit>=1"]}))


def test_in_a_foreign_image_only_the_libraries_of_vllm_and_torch_must_load(audit):
    lent = stored("device", lent=True, spec=SPEC | {"python": SPEC["python"] | {"protected": ["*"]}})
    assert "run-time" not in audit(owning("kit", {"kit/fast.abi3.so": BROKEN}) | lent)
    assert "kit cannot find libgone.so.2" in audit.details["run-time"]
    assert audit({"site/vllm/_C.so": BROKEN})["run-time"].startswith("vllm cannot find libgone.so.2")


def test_a_real_library_is_read():
    mapped = Path("/proc/self/maps").read_text().split()
    assert (
        "libc.so.6"
        in read_elf(next(path for path in mapped if "/libm.so" in path or "/libm-" in path)).needed
    )


@pytest.mark.parametrize("step", ["Kit_npu==1", "kit_npu-1-py3-none-any.whl", ""])
def test_drivers_and_a_rehearsals_sdk_may_be_absent(audit, step):
    keys = {"steps": [{"package": step}], "hardware": {"driver_libraries": ["libdrv.so*"]}}
    tree = owning("kit_npu", {"kit/_C.so": library("libdrv.so.1", "libsdk.so")})
    tree |= {} if step else stored("installed/steps", packages={"kit-npu": "1"})
    expected = "kit-npu cannot find libsdk.so (for _C.so); the host mounts the driver's libdrv.so.1"
    assert audit(tree | device(**keys))["run-time"] == expected
    assert "run-time" not in audit(device(rehearsal=True, **keys))
    assert "no vendor SDK: kit-npu cannot find libsdk.so" in audit.details["run-time"]
    assert audit({"site/vllm/_C.so": library("libsdk.so")})["run-time"].startswith("vllm cannot find")


def test_the_compiler_headers_and_preloads_must_exist(audit, tmp_path):
    environment = {"PATH": f"{tmp_path}/bin", "LD_PRELOAD": f"{tmp_path}/liba.so:libb.so"}
    detail = audit(device(hardware={"compiles_at_run_time": True}), **environment)["run-time"]
    assert all(gap in detail for gap in ("C++ compiler", "Python.h", "liba.so", "libb.so"))
    write(tmp_path, {"bin/g++": "", "Python.h": "", "liba.so": library(), "lib/libb.so": library()})
    (tmp_path / "bin/g++").chmod(0o755)
    assert audit({}, **environment) == {}


def test_vllm_0_6_labels_a_build_with_no_kernels_and_asks_for_cudas_packages(audit):
    built = package("vllm", "0.32.0+cpu.empty", "torch>=2", "xformers")
    assert {"vllm", "requirements"} <= set(audit(built))
    empty = device(vllm={"build_env": {"VLLM_TARGET_DEVICE": "empty"}})
    assert not {"vllm", "requirements"} & set(audit(empty))
    assert "vllm needs torch>=2, but 1" in audit(package("torch", "1"))["requirements"]
    assert "needs xformers" in audit(package("vllm", "0.32.0+cpu", "xformers"))["requirements"]
