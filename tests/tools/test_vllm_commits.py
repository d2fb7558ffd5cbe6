"""`vllm.commit`, `upgrade --vllm nightly` and a tree on a compiled wheel, up to the build."""

import hashlib
import json
import os
import shutil
from pathlib import Path

import pytest

from support.commit_index import CommitIndex, compiled_tree, compiled_wheel, write_files
from support.mirror import tarball, wheel
from support.site import this_site
from vllm_kiln import Kiln
from vllm_kiln.downloads.packages import Packages
from vllm_kiln.errors import BuildError
from vllm_kiln.locking.lock_file import read_lock

TREE = compiled_tree(["web"], ["flash==1", "torch==2"])
REQUIRES = ["web", "flash==1", "torch==2", 'sound; extra == "audio"']
NEXT = "1.1rc1.dev5"
PATCH = """--- a/vllm/timeouts.py
+++ b/vllm/timeouts.py
@@ -1,3 +1,3 @@
 CONNECT = 1
-READ = {}
+READ = 9
 WRITE = 3
"""


@pytest.fixture
def index(site_mirror, conda_solved_once, images, tmp_path):
    """The release 1.0, a device `gpu` that takes its wheel, and a device `portable` that takes its source."""
    site_mirror.publish_conda("python", "3.12.0")
    site_mirror.publish_conda("micromamba", "2.0.0")
    for name, version in [("uv", "0.13.0"), ("web", "1"), ("flash", "1"), ("flash", "2"), ("torch", "2")]:
        site_mirror.publish(wheel(name, version))
    for name in ("new", "sound"):
        site_mirror.publish(wheel(name, "1"))
    site_mirror.publish(compiled_wheel("1.0", TREE, REQUIRES))
    site_mirror.publish(("vllm-1.0.tar.gz", archive_of(TREE)))
    images.add("gpu", 'base.conda = ["python"]\nvllm = { version = "1.0", source = "wheel" }')
    images.add("portable", 'base.conda = ["python"]\nvllm.version = "1.0"')
    with CommitIndex(tmp_path / "index") as index:
        with Path(os.environ["KILN_CONFIG"]).open("a") as settings:
            settings.write(index.settings())
        yield index


@pytest.fixture
def commit(index):
    """A commit on main that vLLM has built. It has other kernels than 1.0, and needs two other packages."""
    tree = compiled_tree(["web", "new"], ["flash==2", "torch==2"]) | {
        "csrc/attention.cu": "// two\n",
        "vllm/timeouts.py": "CONNECT = 1\nREAD = 5\nWRITE = 3\n",
    }
    commit = index.commit(tree)
    version = f"{NEXT}+g{commit[:9]}"
    requires = ["web", "new", "flash==2", "torch==2", 'sound; extra == "audio"']
    for_arm = compiled_wheel(version, tree, requires, "cp38-abi3-manylinux_2_28_aarch64")
    index.publish(commit, for_arm, compiled_wheel(version, tree, requires))
    return commit


@pytest.fixture
def run(kiln, images):
    def run(*words, expect=0):
        outcome = kiln(*words, "--images", images, "--device=ours", "--platform=amd64")
        assert outcome.code == expect, outcome.err
        return outcome.out if "--json" in words else outcome.out + outcome.err

    return run


def archive_of(tree):
    return tarball({f"vllm-1.0/{name}": text for name, text in tree.items()}, "gz")


def ours(images, lines, parent="gpu", files=None):
    return images.add("ours", f'extends = "{parent}"\n[vllm]\n{lines}\n', files)


def with_tree(images, changes, lines=""):
    folder = ours(images, f'source = {{ path = "tree" }}\n{lines}')
    write_files(folder / "tree", TREE)
    write_files(folder / "tree", changes)
    return folder / "tree"


def lock_of(images):
    return read_lock(images.path / "ours/linux-amd64.lock")


def packages_of(images):
    return {file.name: file.version for file in lock_of(images).python}


def plan_of(images):
    return Kiln(images.path).plan("ours", platform="amd64")


def test_a_short_id_locks_the_commits_wheel_by_hash_with_its_requirements(run, images, index, commit):
    ours(images, f'commit = "{commit[:7].upper()}"')
    assert f"(commit {commit[:12]})" in run("lock")
    locked = lock_of(images).vllm
    assert locked.commit == commit
    assert locked.file.endswith("x86_64.whl")
    assert locked.sha256 == hashlib.sha256((index.folder / commit / locked.file).read_bytes()).hexdigest()
    assert packages_of(images) == {"web": "1", "new": "1", "flash": "2", "torch": "2"}
    assert "127.0.0.1" not in (images.path / "ours/linux-amd64.lock").read_text()


def test_a_locked_commit_needs_no_network_to_plan(run, images, index, commit):
    ours(images, f'commit = "{commit[:7]}"')
    run("lock")
    index.asked.clear()
    assert f"vLLM {NEXT}+g{commit[:9]}" in run("build", "--dry-run")
    assert index.asked == []


def test_a_full_id_needs_no_repository(run, images, index, commit):
    shutil.rmtree(index.folder / "vllm.git")
    ours(images, f'commit = "{commit[:7]}"')
    assert "Write all 40 characters" in run("lock", expect=3)
    ours(images, f'commit = "{commit}"')
    run("lock")


def test_another_machine_downloads_the_locked_wheel_and_refuses_other_bytes(run, images, index, commit):
    ours(images, f'commit = "{commit}"')
    run("lock")
    locked = lock_of(images).vllm
    packages = Packages(this_site())
    packages.path(locked.sha256).unlink()
    packages.fetch([locked])
    assert packages.contains(locked.sha256)
    packages.path(locked.sha256).unlink()
    (index.folder / commit / locked.file).write_bytes(b"rebuilt")
    with pytest.raises(BuildError, match="is locked"):
        packages.fetch([locked])


def test_a_portable_device_takes_the_commits_python_code_without_cudas_packages(run, images, commit):
    ours(images, f'commit = "{commit}"', "portable")
    run("lock")
    assert packages_of(images) == {"web": "1", "new": "1"}
    assert lock_of(images).vllm_as_source == ["web", "new"]


def test_a_commit_has_its_extras(run, images, commit):
    ours(images, f'commit = "{commit}"\n[python]\npackages = ["vllm[audio]"]')
    run("lock")
    assert "sound" in packages_of(images)


@pytest.mark.parametrize(
    ("lines", "problem"),
    [
        ('commit = "main"', "is not a commit id"),
        ('commit = "0000000"', "No branch of"),
        (f'commit = "{"0" * 40}"', "has no wheel of the commit"),
        ('commit = "COMMIT"\nversion = "1.0"', "Remove vllm.version"),
        (
            'commit = "COMMIT"\nsource = "base"\n[base]\nimage = "vendor/vllm"',
            "takes vLLM from its base image",
        ),
    ],
)
def test_a_commit_that_cannot_be_used_locks_nothing(run, images, commit, lines, problem):
    folder = ours(images, lines.replace("COMMIT", commit))
    assert problem in run("lock", expect=2)
    assert os.listdir(folder) == ["device.toml"]


def test_a_commit_whose_wheel_for_this_platform_is_still_building_says_so(run, images, index):
    commit = index.commit(TREE)
    index.publish(commit, compiled_wheel(NEXT, TREE, REQUIRES, "cp38-abi3-manylinux_2_28_aarch64"))
    ours(images, f'commit = "{commit}"')
    assert "may still be building" in run("lock", expect=2)


@pytest.mark.parametrize(
    ("listing", "problem"),
    [
        ("<html>Sign in</html>", "is not a list of wheels"),
        ('[{"filename": "../../elsewhere.whl"}]', "is not a list of wheels"),
        ('[{"filename": "vllm-1.1.dev1+g0000000-py3-none-any.whl"}]', "was built from another"),
    ],
)
def test_a_wrong_answer_of_the_mirror_is_refused(run, images, index, commit, listing, problem):
    (index.folder / commit / "vllm/metadata.json").write_text(listing)
    ours(images, f'commit = "{commit}"')
    assert problem in run("lock", expect=3)


def test_a_child_that_names_a_release_leaves_its_parents_commit(run, images, commit):
    images.add("nightly", f'extends = "gpu"\nvllm.commit = "{commit}"')
    ours(images, 'version = "1.0"', "nightly")
    assert plan_of(images).device.labelled_vllm == "1.0"
    ours(images, "", "nightly")
    assert plan_of(images).device.labelled_vllm == f"{NEXT}+g{commit[:9]}"


def test_a_commit_whose_wheel_has_a_releases_version_still_gets_tags_of_its_own(images, index):
    commit = index.commit(TREE)
    index.publish(commit, compiled_wheel("1.0", TREE, REQUIRES))
    ours(images, f'commit = "{commit}"')
    (entry,) = Kiln(images.path).matrix("ours")
    assert entry.candidates.startswith(f"ours-1.0_g{commit[:9]}-candidate.")


@pytest.mark.parametrize(
    ("versions", "old_value", "status"), [(">=1.1,<1.2", 5, "ok"), (">=1.1,<1.2", 2, "conflict")]
)
def test_patches_are_checked_against_the_commit_as_the_coming_release(
    kiln, images, commit, versions, old_value, status
):
    patch = f"Versions: {versions}\n\n{PATCH.format(old_value)}"
    ours(images, f'commit = "{commit}"\npatches = ["fix.patch"]', files={"fix.patch": patch})
    outcome = kiln("patches", "check", "--images", images, "--device=ours", "--platform=amd64", "--json")
    (finding,) = json.loads(outcome.out)["patches"]
    assert finding["in_range"]
    assert finding["status"] == status


def test_a_dry_run_to_the_nightly_says_what_would_move(run, images, commit):
    ours(images, 'version = "1.0"\npatches = ["fix.patch"]', files={"fix.patch": PATCH.format(2)})
    run("lock")
    result = json.loads(run("upgrade", "--vllm=nightly", "--dry-run", "--json", expect=4))
    assert result["to"] == f"{NEXT}+g{commit[:9]}"
    assert [patch["status"] for patch in result["patches"]] == ["conflict"]
    assert {"name": "flash", "from": "1", "to": "2"} in result["packages"]


@pytest.mark.parametrize(
    ("wanted", "status"), [("nightly", "current"), ("latest", "current"), ("1.0", "dry-run")]
)
def test_a_device_on_the_nightly_goes_back_only_to_a_release_that_is_named(
    run, images, commit, wanted, status
):
    ours(images, f'commit = "{commit[:7]}"')
    run("lock")
    assert json.loads(run("upgrade", f"--vllm={wanted}", "--dry-run", "--json"))["status"] == status


def test_a_tree_has_the_kernels_and_packages_of_its_release(run, images, index):
    harmless = {"vllm/timeouts.py": "READ = 7\n", "csrc/README.md": "Notes\n"}
    harmless["pyproject.toml"] = TREE["pyproject.toml"].replace("80", "100")
    with_tree(images, harmless)
    run("lock")
    lock = lock_of(images)
    assert lock.vllm.file.endswith(".whl")
    assert packages_of(images) == {"web": "1", "flash": "1", "torch": "2"}
    assert lock.vllm_tree.built == ["vllm/_C.abi3.so", "vllm/third_party/gemm"]
    assert plan_of(images).device.labelled_vllm == "1.0+tree"


def test_the_lock_follows_a_trees_requirements(run, images, index):
    tree = with_tree(images, {})
    run("lock")
    write_files(tree, {"requirements/cuda.txt": "-r common.txt\nflash==2\nnew\ntorch==2\n"})
    run("lock")
    assert packages_of(images) == {"web": "1", "flash": "2", "new": "1", "torch": "2"}


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"csrc/attention.cu": "// ours\n"}, "csrc/attention.cu"),
        ({"csrc/attention.cu": None}, "csrc/attention.cu"),
        ({"rust/src/main.rs": ""}, "rust/src/main.rs"),
        ({"CMakeLists.txt": ""}, "CMakeLists.txt"),
        ({"vllm/_C.abi3.so": "ours"}, "vllm/_C.abi3.so"),
        ({"pyproject.toml": '[project.scripts]\nother = "vllm:main"\n'}, "pyproject.toml"),
        (
            {"requirements/cuda.txt": "-r common.txt\nflash==1\ntorch==3\n"},
            "the torch of requirements/cuda.txt",
        ),
    ],
)
def test_a_tree_with_other_native_code_stops_at_lock(run, images, index, changes, named):
    tree = with_tree(images, changes)
    output = run("lock", expect=2)
    assert f"differs: {named}." in output
    assert "git merge-base" in output
    assert not tree.with_name("linux-amd64.lock").exists()


def test_only_a_native_edit_after_lock_makes_the_lock_stale(run, images, index):
    tree = with_tree(images, {})
    run("lock")
    write_files(tree, {"vllm/timeouts.py": "READ = 8\n", "vllm/unused.py": None})
    assert "stale" not in run("build", "--dry-run")
    write_files(tree, {"csrc/attention.cu": "// ours\n"})
    assert "changed: vllm native code" in run("build", "--locked", "--dry-run", expect=2)
    assert "changed: vllm native code" in run("render", "--out", tree.parent / "rendered", expect=2)
    assert "csrc/attention.cu" in run("lock", expect=2)


def test_a_source_archive_is_checked_as_a_tree_is(run, images, index):
    files = {"fork.tar.gz": archive_of(TREE | {"csrc/attention.cu": "// ours\n"})}
    ours(images, 'source = { path = "fork.tar.gz" }', files=files)
    assert "differs: csrc/attention.cu." in run("lock", expect=2)


def test_a_branch_off_main_needs_the_commit_that_it_is_based_on(run, images, index, commit):
    fix = index.commit({"vllm/timeouts.py": "READ = 7\n"}, "fix")
    source = f'source = {{ git = "{index.repository}", ref = "fix" }}'
    ours(images, source)
    assert "csrc/attention.cu" in run("lock", expect=2)
    ours(images, f'{source}\ncommit = "{commit[:7]}"')
    run("lock")
    assert lock_of(images).vllm.commit == commit
    assert packages_of(images) == {"web": "1", "new": "1", "flash": "2", "torch": "2"}
    assert plan_of(images).device.labelled_vllm == f"{NEXT}+g{fix[:9]}"


def test_a_wheel_of_another_version_stops(run, images, index):
    name, content = compiled_wheel("1.2+ours", TREE, REQUIRES)
    ours(images, f'source = {{ path = "{name}" }}', files={name: content})
    assert "is vLLM 1.2+ours, and not 1.0" in run("lock", expect=2)
    ours(images, f'source = {{ path = "{name}" }}\nversion = "1.2"', files={name: content})
    run("lock")


def test_a_patch_that_changes_the_requirements_stops(run, images, index):
    more = "--- a/requirements/cuda.txt\n+++ b/requirements/cuda.txt\n@@ -1 +1,2 @@\n -r common.txt\n+new\n"
    ours(images, 'patches = ["fix.patch"]', files={"fix.patch": PATCH.format(2) + more})
    assert "it also changes requirements/cuda.txt" in run("lock", expect=2)
