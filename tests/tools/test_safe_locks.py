"""What a lock may run, choose and claim. Real uv against a mirror on loopback, with no engine."""

import json
import os

import pytest

from support.mirror import tarball, vllm_release, vllm_tree, wheel
from vllm_kiln.locking.lock_file import read_lock

PARENT = 'base.conda = ["python", "tzdata"]\nvllm.version = "0.32.0"\n'
LATE = "2026-06-01"


@pytest.fixture
def mirror(site_mirror, conda_solved_once, images):
    for name, version in (("python", "3.12.0"), ("micromamba", "2.0.0"), ("tzdata", "2026a")):
        site_mirror.publish_conda(name, version)
    site_mirror.publish(wheel("uv", "0.13.0"))
    site_mirror.publish(wheel("web", "1.0"))
    site_mirror.publish(wheel("web", "2.0"), uploaded=LATE)
    site_mirror.publish(vllm_release("0.32.0", ["web"]), uploaded="2026-02-01")
    images.add("parent", PARENT)
    return site_mirror


@pytest.fixture
def lock(kiln, images, mirror):
    def run(*packages, more="", files=None, options=(), expect=0):
        folder = images.add(
            "team", f'extends = "parent"\npython.packages = {json.dumps(packages)}\n{more}', files
        )
        outcome = kiln("lock", "--images", images, "--device=team", "--platform=amd64", *options)
        assert outcome.code == expect, outcome.err
        run.said = outcome.err
        return None if expect else read_lock(folder / "linux-amd64.lock")

    return run


def versions(lock):
    return {file.name: file.version for file in lock.python}


@pytest.fixture
def trace(tmp_path):
    """A file that a source archive's code writes if it is ever run on this machine."""
    return tmp_path / "it-ran"


def source(name, version, trace, files=None):
    files = {"setup.py": f"open({str(trace)!r}, 'w')", **(files or {})}
    return f"{name}-{version}.tar.gz", tarball({f"{name}/{path}": text for path, text in files.items()}, "gz")


def pkg_info(name, version, *lines, standard="2.2"):
    return {
        "PKG-INFO": "\n".join(
            [f"Metadata-Version: {standard}", f"Name: {name}", f"Version: {version}", *lines]
        )
    }


@pytest.mark.parametrize(
    "files",
    [
        pkg_info("old", "1.0", "Requires-Dist: leaf"),
        {"pyproject.toml": 'project = { name = "old", version = "1.0", dependencies = ["leaf"] }'},
    ],
    ids=["PKG-INFO", "pyproject.toml"],
)
def test_a_source_archive_with_static_metadata_is_locked_without_running_it(lock, mirror, trace, files):
    mirror.publish(wheel("app", "1.0", ["old"]))
    mirror.publish(source("old", "1.0", trace, files))
    mirror.publish(wheel("leaf", "1.0"))
    assert versions(lock("app")) == {"app": "1.0", "leaf": "1.0", "old": "1.0", "web": "1.0"}
    assert not trace.exists()


@pytest.mark.parametrize(
    "files",
    [{}, pkg_info("old", "1.0", standard="2.1"), pkg_info("old", "1.0", "Dynamic: Requires-Dist")],
    ids=["none", "old", "dynamic"],
)
def test_without_reliable_metadata_or_an_engine_the_lock_stops(lock, mirror, trace, files):
    mirror.publish(wheel("app", "1.0", ["old"]))
    mirror.publish(source("old", "1.0", trace, files))
    lock("app", expect=3)
    assert "old-1.0.tar.gz has no wheel" in lock.said
    assert "Docker or Podman" in lock.said
    assert not trace.exists()


def test_a_projects_build_tool_is_not_run_on_this_machine(lock, mirror, trace):
    mirror.publish(source("tool", "1.0", trace))
    settings = 'project = { name = "own", version = "1" }\nbuild-system.requires = ["tool"]'
    lock("./own", files={"own/pyproject.toml": settings}, expect=3)
    assert "tool-1.0.tar.gz has no wheel" in lock.said
    assert not trace.exists()


def test_a_source_archive_is_taken_only_where_no_wheel_fits(lock, mirror, trace):
    mirror.publish(wheel("old", "1.0"))
    mirror.publish(source("old", "2.0", trace, pkg_info("old", "2.0")))
    assert versions(lock("old"))["old"] == "1.0"
    assert versions(lock("old>1"))["old"] == "2.0"


def test_only_the_package_that_must_be_late_loses_the_date_limit_and_it_is_named(lock, mirror):
    mirror.publish(wheel("app", "1.0", ["core>=2"]))
    mirror.publish(wheel("core", "1.0"))
    mirror.publish(wheel("core", "2.0", ["leaf"]), uploaded=LATE)
    mirror.publish(wheel("leaf", "1.0"))
    mirror.publish(wheel("leaf", "2.0"), uploaded=LATE)
    found = lock("app")
    assert versions(found) == {"app": "1.0", "core": "2.0", "leaf": "1.0", "web": "1.0"}
    assert found.date_exceptions == {"core": LATE}
    assert f"Later than the date limit of 2026-02-15: core 2.0 ({LATE})" in lock.said


def test_a_file_without_a_date_is_named(lock, mirror):
    mirror.publish(wheel("app", "1.0", ["core"]))
    mirror.publish(wheel("core", "1.0"), uploaded=None)
    found = lock("app")
    assert versions(found)["web"] == "1.0"
    assert found.date_exceptions == {"core": "undated"}
    assert "the index gives no date: core" in lock.said


def test_a_yanked_file_is_passed_over_for_another_of_its_release(lock, mirror):
    yanked = wheel("web", "1.0", tag="cp312-cp312-manylinux_2_28_x86_64")
    mirror.publish(yanked)
    mirror.yanked.add(yanked[0])
    assert [file.file for file in lock().python] == ["web-1.0-py3-none-any.whl"]


@pytest.mark.parametrize(
    ("vllm", "fastapi"), [("0.22.1", "0.136.3"), ("0.23.0", "0.136.3"), ("0.40.0", "0.137.2")]
)
def test_an_old_vllm_gets_a_fastapi_that_its_metrics_work_with(lock, mirror, vllm, fastapi):
    mirror.publish(wheel("fastapi", "0.136.3"))
    mirror.publish(wheel("fastapi", "0.137.2"))
    mirror.publish(vllm_release(vllm, ["fastapi[standard]>=0.115"]))
    assert versions(lock(more=f'vllm.version = "{vllm}"')) == {"fastapi": fastapi}


@pytest.mark.parametrize(
    ("asked", "cause"),
    [
        ("web==1.5", "web==1.5, but no configured index has such a version"),
        ("web>=7", "The nearest versions are 1.0, 2.0"),
        ("app", "app asks for web==9, but no configured index has such a version"),
        ("windows", "no such release has a file for Python 3.12.0 on linux/amd64"),
        ("gone", "every such release is yanked"),
    ],
)
def test_a_version_that_cannot_be_had_is_not_called_a_conflict(lock, mirror, asked, cause):
    mirror.publish(wheel("app", "1.0", ["web==9"]))
    mirror.publish(wheel("windows", "1.0", tag="cp312-cp312-win_amd64"))
    mirror.publish(wheel("gone", "1.0"))
    mirror.yanked.add("gone-1.0-py3-none-any.whl")
    lock(asked, expect=2)
    assert cause in lock.said
    assert "python.conflicts" not in lock.said


def test_a_python_package_is_not_taken_for_the_conda_package_of_its_name(lock, mirror):
    mirror.publish(wheel("tzdata", "2026.1"))
    lock()
    lock("tzdata")
    assert "linux-amd64.lock: +tzdata 2026.1\n" in lock.said


def test_vllm_from_another_source_has_moved_and_not_gone(lock):
    lock()
    files = {f"tree/{name}": text for name, text in vllm_tree(["web"]).items()}
    lock(more='vllm.source = { path = "tree" }', files=files)
    assert "linux-amd64.lock: vllm 0.32.0 -> 0.32.0 (local source)\n" in lock.said


@pytest.mark.parametrize(
    ("line", "option"),
    [
        ("--no-binary web", "--no-binary"),
        ("--no-binary=:all:", "--no-binary"),
        ("--pre", "--pre"),
        ("--use-feature=fast-deps", "--use-feature"),
        ("--require-hashes", "--require-hashes"),
        ('web --global-option="--fast"', "--global-option"),
    ],
)
def test_an_option_that_would_be_dropped_is_refused_even_with_a_fresh_lock(lock, line, option):
    lock("-r r.txt", files={"r.txt": "web"})
    lock("-r r.txt", files={"r.txt": f"web\n{line}"}, expect=2)
    assert f"r.txt: line 2: {option}" in lock.said


@pytest.mark.parametrize("line", ["--no-index", "--trusted-host mirror.example"])
def test_an_option_that_is_a_site_setting_is_refused_where_the_site_lacks_it(lock, line):
    lock("-r r.txt", files={"r.txt": f"web\n{line}"}, expect=2)
    assert "is a local setting" in lock.said


def test_a_trusted_host_that_the_site_has_is_accepted(lock):
    os.environ["PIP_TRUSTED_HOST"] = "mirror.example"
    assert "web" in versions(lock("-r r.txt", files={"r.txt": "web\n--trusted-host mirror.example"}))


def test_only_binary_is_obeyed(lock, mirror, trace):
    mirror.publish(source("old", "1.0", trace, pkg_info("old", "1.0")))
    assert "old" in versions(lock("-r r.txt", files={"r.txt": "old\n--only-binary web\n--prefer-binary"}))
    lock("-r r.txt", files={"r.txt": "old\n--only-binary :all:"}, expect=2)
    assert "old 1.0 has no wheel" in lock.said
