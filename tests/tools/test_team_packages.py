"""What teams write in python.packages and python.requirements. Real uv and git, against a mirror on loopback."""

import hashlib
import json
import os
import shutil
from pathlib import Path

import pytest

from support.debian_mirror import pin_the_os
from support.mirror import PASSWORD, project, tarball, vllm_release, vllm_tree, wheel
from support.registry import run
from support.site import cache_folder, this_site
from vllm_kiln import Kiln
from vllm_kiln.building.downloads import fetch_downloads
from vllm_kiln.downloads.packages import Packages
from vllm_kiln.errors import BuildError
from vllm_kiln.locking.lock_file import read_lock
from vllm_kiln.planning.plan import make_plan
from vllm_kiln.planning.steps import step_inputs

PARENT = 'base.conda = ["python", "pytorch"]\nvllm.version = "0.32.0"\npython.protected = ["torch"]\n'
EXTRAS = "Name: vllm\nProvides-Extra: audio\nRequires-Dist: sound; extra == 'audio'\nRequires-Dist: web>=2\n"


@pytest.fixture
def mirror(site_mirror, conda_solved_once, images, kiln):
    for name, version, holds in (
        ("python", "3.12.0", None),
        ("micromamba", "2.0.0", None),
        ("pytorch", "2.13.0", "torch"),
    ):
        site_mirror.publish_conda(name, version, holds)
    files = {**vllm_tree(["web>=2", "codec>=2", "helper"]), "PKG-INFO": EXTRAS}
    site_mirror.publish(
        ("vllm-0.32.0.tar.gz", tarball({f"vllm/{name}": data for name, data in files.items()}, "gz"))
    )
    releases = [
        ("uv", "0.13.0"),
        ("codec", "1.0"),
        ("codec", "2.0"),
        ("sound", "1.0"),
        ("small", "1.0"),
        ("small", "2.0"),
    ]
    releases += [("web", "1.0", ["codec<2"]), ("web", "2.0"), ("web", "3.0"), ("helper", "1.0", ["web>=2"])]
    for release in releases:
        site_mirror.publish(wheel(*release))
    images.add("parent", PARENT + "trim.strip_symbols = true")
    assert kiln("lock", "--images", images, "--device=parent", "--platform=amd64").code == 0
    return site_mirror


@pytest.fixture
def lock(kiln, images, mirror):
    def locked(*packages, more="", files=None, name="team", parent="parent", options=(), expect=0):
        text = f'extends = "{parent}"\n[python]\npackages = {json.dumps(packages)}\n{more}'
        folder = images.add(name, text, files)
        outcome = kiln("lock", "--images", images, "--device", name, "--platform=amd64", *options)
        assert outcome.code == expect, outcome.err
        assert PASSWORD not in outcome.out + outcome.err, outcome.err
        locked.said = outcome.err
        return None if expect else read_lock(folder / "linux-amd64.lock")

    return locked


def added(lock):
    return {file.name: file.version for file in lock.python_layers[-1]}


def planned(images, name):
    plan = Kiln(images).plan(name, platform="amd64")
    return make_plan(plan.inputs, plan.locker(this_site()).current(locked=True))


def test_each_device_adds_a_layer_above_those_of_its_parent(lock, images):
    lock("small==1.0  # a comment", "helper")
    lock("sound", name="app", parent="team")
    parent, team, app = (
        {layer.name: step_inputs(layer) for layer in planned(images, name).layers}
        for name in ("parent", "team", "app")
    )
    assert list(app) == ["base", "dependencies", "vllm", "patches", "packages", "packages-2", "plugin"]
    assert [name for name in parent if team[name] != parent[name]] == ["plugin"]
    assert [name for name in team if app[name] != team[name]] == ["plugin"]


def test_a_changed_version_goes_into_the_dependencies(lock, images):
    found = lock("web==2.0", "small")
    assert found.stacking is None
    assert added(found)["web"] == "2.0"
    assert added(found)["small"] == "2.0"
    assert "packages" not in [layer.name for layer in planned(images, "team").layers]


def test_a_requirements_file_is_read_as_pip_reads_it(lock, mirror):
    files = {
        "requirements.txt": f"\ufeff-i {mirror.index}\r\nvllm[audio]==0.32.0\r\n-r sub/more.txt # x\r\n-c pins.txt",
        "sub/more.txt": "small ; python_version >= '3.10'\nabsent ; sys_platform == 'win32'",
        "pins.txt": "small<2\nunused==1",
    }
    assert added(lock(more='requirements = ["requirements.txt"]', files=files)) == {
        "small": "1.0",
        "sound": "1.0",
    }
    assert added(lock("-r requirements.txt")) == {"small": "1.0", "sound": "1.0"}


def test_an_index_that_the_site_lacks_is_pointed_to_the_settings(lock):
    files = {"r.txt": f"small\n--extra-index-url https://me:{PASSWORD}@team.example/simple"}
    lock("-r r.txt", files=files, expect=2)
    assert "r.txt: line 2" in lock.said
    assert 'extra_python = ["https://team.example/simple"]' in lock.said


def test_a_hash_in_a_requirements_file_is_enforced(lock):
    right = hashlib.sha256(wheel("small", "1.0")[1]).hexdigest()
    assert added(lock("-r r.txt", files={"r.txt": f"small==1.0 --hash=sha256:{right}"})) == {"small": "1.0"}
    lock("-r r.txt", files={"r.txt": f"small==1.0 --hash=sha256:{'0' * 64}"}, expect=4)
    assert "no --hash" in lock.said


def test_a_misspelt_extra_of_vllm_and_another_vllm_are_named(lock):
    lock("vllm[audoi]", expect=2)
    assert "Did you mean 'audio'?" in lock.said
    lock("vllm==0.31.0", expect=2)
    assert "chosen under [vllm], which has 0.32.0" in lock.said


def test_an_upgrade_stops_at_a_requirement_that_pins_the_old_vllm(lock, mirror, kiln, images):
    lock("vllm[audio]==0.32.0")
    mirror.publish(vllm_release("0.33.0"))
    outcome = kiln("upgrade", "--images", images, "--device=team", "--dry-run")
    assert outcome.code == 2
    assert "on vLLM 0.33.0: python.packages" in outcome.err


def test_a_declared_conflict_lets_the_teams_pin_and_its_needs_win(lock):
    lock("web==1.0", expect=4)
    found = added(lock("web==1.0", more='conflicts = ["vllm needs web"]'))
    assert found["web"] == "1.0"
    assert found["codec"] == "1.0"
    assert found["helper"] == "1.0"


def test_a_local_project_is_locked_by_its_contents(lock, images, kiln):
    files = {
        f"parser/{name}": text
        for name, text in project("team-parser", ["small", "sound; extra == 'x'"]).items()
    }
    found = lock("-e ./parser[x]", files=files)
    assert added(found) == {"small": "2.0", "sound": "1.0", "team-parser": "1.0"}
    assert [file.name for file in found.direct[0].build] == ["small"]
    assert str(images) not in (images.path / "team/linux-amd64.lock").read_text()
    pin_the_os(images.path / "team/linux-amd64.lock")
    check = ("lock", "--images", images, "--device=team", "--platform=amd64", "--check")
    source = images.path / "team/parser/code.py"
    os.utime(source, (0, 0))
    assert kiln(*check).code == 0
    source.write_text("EDITED = True\n")
    assert "changed: direct" in kiln(*check).err


def commit(repository, files):
    for name, text in files.items():
        (repository / name).parent.mkdir(parents=True, exist_ok=True)
        (repository / name).write_text(text)
    identity = ("-c", "user.name=test", "-c", "user.email=test@example.invalid")
    for words in (["init", "-qb", "main"], ["add", "--all"], [*identity, "commit", "-qm", "change"]):
        run("git", *words, cwd=repository)
    return run("git", "rev-parse", "HEAD", cwd=repository).strip()


def fetched_anew(images):
    for folder in ("downloads", "vllm-sources"):
        shutil.rmtree(cache_folder(folder), ignore_errors=True)
    plan = planned(images, "team")
    fetch_downloads(plan, plan.layers, Packages(this_site()))
    return Packages(this_site()).contains(plan.lock.direct[0].file.sha256)


def test_a_git_ref_stays_on_its_commit_until_it_is_upgraded(lock, images, tmp_path):
    first = commit(tmp_path / "repo", {f"sub/{name}": text for name, text in project("tool").items()})
    entry = f"tool @ git+{(tmp_path / 'repo').as_uri()}@main#subdirectory=sub"
    assert lock(entry).direct[0].commit == first
    second = commit(tmp_path / "repo", {"sub/code.py": "NEW = True\n"})
    assert lock(entry, "small").direct[0].commit == first
    assert fetched_anew(images)
    assert lock(entry, options=["--upgrade-package=tool"]).direct[0].commit == second
    lock(entry.replace("tool @", "other @").replace("@main", f"@{first}"), expect=2)
    assert "is the package tool, not other" in lock.said


@pytest.mark.parametrize("password", [PASSWORD, "${TEAM_PASSWORD}"])
def test_a_wheels_address_and_login_stay_in_the_users_file(
    lock, images, mirror, kiln, tmp_path, monkeypatch, password
):
    monkeypatch.setenv("TEAM_PASSWORD", PASSWORD)
    name, mirror.files["private-1.0-py3-none-any.whl"] = wheel("private", "1.0", ["small"])
    assert added(lock(f"https://builder:{password}@{mirror.host}/files/{name}")) == {
        "private": "1.0",
        "small": "2.0",
    }
    assert (
        kiln(
            "render", "--images", images, "--device=team", "--platform=amd64", "--out", tmp_path / "out"
        ).code
        == 0
    )
    written = [images.path / "team/linux-amd64.lock", *filter(Path.is_file, (tmp_path / "out").rglob("*"))]
    assert [path for path in written if mirror.host.encode() in path.read_bytes()] == []
    assert PASSWORD not in kiln("show", "--images", images, "--device=team", "--json").out
    assert fetched_anew(images)
    mirror.damaged.add(name)
    with pytest.raises(BuildError, match="is locked"):
        fetched_anew(images)


@pytest.mark.parametrize(
    ("files", "code", "message"),
    [
        (project("torch"), 2, "would replace the image's torch"),
        (
            project("tool", ["other @ https://team.example/other-1-py3-none-any.whl"]),
            2,
            'Add "other @ URL"',
        ),
        (project("tool", is_static=False), 3, "That code is run only in a container"),
        ({"pyproject.toml": "[build-system"}, 2, "pyproject.toml cannot be used"),
        ({"README": ""}, 2, "no folder with a pyproject.toml"),
    ],
)
def test_a_project_that_cannot_be_taken_is_explained(lock, files, code, message):
    lock("./own", files={f"own/{name}": text for name, text in files.items()}, expect=code)
    assert message in lock.said
