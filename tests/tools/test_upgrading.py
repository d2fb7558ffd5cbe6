"""`upgrade` up to its build, with real uv and rattler, and the job that proposes it. tests/engine has the rest."""

import json

import pytest

from support.mirror import tarball, vllm_tree, wheel
from support.registry import run
from support.upgrades import Weekly
from unit.patching.made_up_releases import RELEASES, diff, hook
from vllm_kiln import BuildError, Kiln
from vllm_kiln._util import paths
from vllm_kiln._util.files import source_files

DEVICE = 'base.conda = ["python"]\nvllm.version = "1.0"\nserve.args = ["--swap_sp=2", "--no-kept"]\n'
PATCHES = {"fix.patch": diff(), "hook.py": hook("vllm")}


def stub_release(version):
    flags = ["--kept", *(["--swap-space", "--no-kept"] if version == "1.0" else [])]
    fields = "    host: str\n" + "    old_name: str\n" * (version == "1.0")
    files = vllm_tree(["web<2" if version == "1.0" else "web>=2"]) | {
        "vllm/core.py": RELEASES[version],
        "vllm/engine/arg_utils.py": "".join(f"group.add_argument('-x', {flag!r})\n" for flag in flags),
        "vllm/entrypoints/openai/cli_args.py": f"class FrontendArgs:\n{fields}",
    }
    return f"vllm-{version}.tar.gz", tarball(
        {f"vllm-{version}/{name}": it for name, it in files.items()}, "gz"
    )


@pytest.fixture
def upgrade(kiln, images, site_mirror, conda_solved_once):
    """Runs it on `d`, which is locked at 1.0, and sees that no file changes."""
    site_mirror.publish_conda("python", "3.12.0")
    site_mirror.publish_conda("micromamba", "2.0.0")
    releases = [wheel("uv", "0.13.0"), wheel("web", "1"), wheel("web", "2")]
    for release in (*releases, *map(stub_release, ("1.0", "1.2", "1.4"))):
        site_mirror.publish(release)
    images.add("d", f"{DEVICE}vllm.patches = {list(PATCHES)}\n", PATCHES)
    assert kiln("lock", "--images", images, "--device=d", "--platform=amd64").code == 0

    def contents():
        return {name: path.read_bytes() for name, path in source_files(images.path).items()}

    def run(*words, device="d", expect=0):
        before = contents()
        outcome = kiln("upgrade", "--images", images, "--device", device, "--platform=amd64", *words)
        assert outcome.code == expect, outcome.err
        assert contents() == before, outcome.err
        return json.loads(outcome.out) if "--json" in words else outcome

    return run


def set_version(images, version):
    file = images.path / "d/device.toml"
    file.write_text(file.read_text().replace('"1.0"', f'"{version}"'))


def statuses(result):
    return {patch["id"]: patch["status"] for patch in result["patches"]}


def test_a_dry_run_says_what_would_move(upgrade, images):
    images.add("follows", 'extends = "d"')
    images.add("stays", 'extends = "d"\nvllm.version = "1.0"')
    result = upgrade("--vllm=v1.2.0", "--dry-run", "--json")
    assert [result[key] for key in ("format", "from", "to", "status")] == [1, "1.0", "1.2", "dry-run"]
    assert statuses(result) == {"fix": "changed", "hook": "changed"}
    assert result["packages"] == [
        {"name": "vllm", "from": "1.0", "to": "1.2"},
        {"name": "web", "from": "1", "to": "2"},
    ]
    assert result["removed_flags"] == [
        {"flag": "--old-name", "used": False},
        {"flag": "--swap-space", "used": True},
    ]
    assert result["followers"] == ["follows"]
    text = upgrade("--vllm=1.2", "--dry-run").out
    assert text.startswith("# Upgrade `d` from vLLM 1.0 to 1.2\n")
    for line in ("- `fix`: changed", "| `web` | `1` | `2` |", "no longer takes:** `--swap-space`."):
        assert f"{line}\n" in text


def test_a_conflict_stops_it_with_a_report(upgrade, images):
    result = upgrade("--json", expect=4)
    assert result["to"] == "1.4"
    assert result["status"] == "failed"
    assert statuses(result)["fix"] == "conflict"
    assert "Lock d" not in upgrade(expect=4).err
    assert "| `web` |" in upgrade("--dry-run", expect=4).out
    with pytest.raises(BuildError, match="would fail on fix"):
        Kiln(images).upgrade("d")
    assert Kiln(images).upgrade("d", dry_run=True).error.exit_code == 4


def test_a_patch_is_compared_with_the_locks_release_after_an_edit_by_hand(upgrade, kiln, images):
    set_version(images, "1.2")
    for words in ([], ["--vllm=1.2"]):
        outcome = kiln(
            "patches", "check", "--images", images, "--device=d", "--platform=amd64", "--json", *words
        )
        assert statuses(json.loads(outcome.out)) == {"fix": "changed", "hook": "changed"}
    result = upgrade("--vllm=1.2", "--dry-run", "--json")
    assert result["from"] == "1.0"
    assert result["to"] == "1.2"
    assert statuses(result)["fix"] == "changed"


def test_another_packages_patch_is_judged_on_the_new_lock(upgrade, images):
    patch = (
        "Versions: <2\n\n--- a/web/__init__.py\n+++ b/web/__init__.py\n@@ -1 +1 @@\n-VERSION = '1'\n+A = 1\n"
    )
    images.add("d", DEVICE + 'vllm.patches = ["web.patch"]', {"web.patch": patch})
    (found,) = upgrade("--vllm=1.2", "--dry-run", "--json", expect=4)["patches"]
    assert not found["in_range"]
    assert found["fails_build"]


def test_it_goes_back_only_when_told_to(upgrade, images, site_mirror):
    assert upgrade("--vllm=1.0.0").out == "`d` is already on vLLM 1.0. Nothing was changed.\n"
    images.add("ahead", DEVICE.replace("1.0", "1.5"))
    assert upgrade("--json", device="ahead")["status"] == "current"
    outcome = upgrade("--vllm=1.2", "--dry-run", device="ahead")
    assert outcome.out.startswith("# Downgrade `ahead` from vLLM 1.5 to 1.2\n")
    assert "could not be read from the source" in outcome.out


def test_latest_is_never_a_yanked_release(upgrade, site_mirror):
    site_mirror.yanked.add("vllm-1.4.tar.gz")
    assert upgrade("--dry-run", "--json")["to"] == "1.2"


def test_each_platforms_lock_is_made(upgrade, kiln, images):
    assert kiln("lock", "--images", images, "--device=d", "--platform=arm64").code == 0
    result = upgrade("--vllm=1.2", "--dry-run", "--json")
    names = ["linux-amd64.lock", "linux-arm64.lock", "device.toml"]
    assert result["files"] == [str(images.path / "d" / name) for name in names]
    assert result["untested_platforms"] == ["linux/arm64"]


def test_what_cannot_be_upgraded_is_explained(upgrade, images, monkeypatch):
    images.add("tree", 'extends = "d"\nvllm.source = { path = "." }')
    monkeypatch.setattr(paths, "INSTALLED", True)
    for device, words, code, message in [
        ("d", ["--vllm=1.3"], 2, "nearest versions are 1.0, 1.2, 1.4"),
        ("d", ["--vllm=newest"], 2, "is not a version"),
        ("d", ["--vllm="], 2, "is not a version"),
        ("d", ["--device=tree"], 2, "names several devices"),
        ("d", ["--no-smoke", "--require=cpu"], 2, "needs the smoke test"),
        ("d", ["--vllm=1.2"], 3, "No Docker engine"),
        ("tree", [], 2, "Update that source"),
        ("ascend910b", [], 2, "--base-image REF"),
        ("cpu", [], 2, 'Write extends = "cpu"'),
    ]:
        assert message in upgrade(*words, device=device, expect=code).err


def test_the_weekly_job_leaves_nothing_to_propose_without_a_success(upgrade, images, tmp_path):
    weekly = Weekly(tmp_path, images, KILN_UPGRADE_DEVICES="d")
    weekly.github("matrix")
    assert '"device": "d"' in (tmp_path / "output").read_text()
    assert "- `fix`: conflict" in weekly.github("upgrade", "d", expect=4)
    # With no engine the OS cannot be renewed, which fails the job.
    assert "already on vLLM 1.0" in weekly.gitlab("upgrade", expect=3, KILN_UPGRADE_OPTIONS="--vllm 1.0")
    assert weekly.github("propose") == ""


@pytest.fixture
def weekly(images, tmp_path):
    """With the bundle of one upgrade."""
    images.add("d", DEVICE)
    weekly = Weekly(tmp_path, images)
    (tmp_path / "upgrades").mkdir()
    identity = ["-c", "user.name=test", "-c", "user.email="]
    for words in (
        ["checkout", "-b", "kiln-upgrade/d-1.2"],
        [*identity, "commit", "--allow-empty", "-m", "Upgrade `d`\n\n## $(Report)"],
        ["bundle", "create", tmp_path / "upgrades/d.bundle", "main..kiln-upgrade/d-1.2"],
    ):
        run("git", *words, cwd=tmp_path / "first")
    return weekly


def test_github_gets_one_pull_request_even_if_the_first_try_fails(weekly, tmp_path):
    working = (tmp_path / "gh").read_text()
    weekly.program(tmp_path / "gh", "exit 1")
    weekly.github("propose", expect=1)
    (tmp_path / "gh").write_text(working)
    weekly.github("propose")
    assert "proposed already" in weekly.github("propose")
    assert (tmp_path / "requests").read_text() == (
        f"job-token pr create --repo {weekly.remote.as_uri()} --head kiln-upgrade/d-1.2 "
        "--title Upgrade `d` --body-file -\n## $(Report)\n\n"
    )


def test_gitlab_is_asked_for_a_merge_request(weekly, tmp_path):
    assert "KILN_UPGRADE_TOKEN: is not set" in weekly.gitlab("propose-upgrades", expect=2)
    weekly.gitlab("propose-upgrades", KILN_UPGRADE_TOKEN="token")
    assert "=merge_request.create\n" in (tmp_path / "options").read_text()
    assert weekly.git("log", "--format=%s", "main..kiln-upgrade/d-1.2") == "Upgrade `d`\n"


def test_an_upgrade_stops_at_a_parents_patch_for_the_old_release(upgrade, images):
    patches = {"fix.patch": diff(versions="<1.1"), "hook.py": hook("vllm", versions={"vllm": "<1.1"})}
    images.add("d", f"{DEVICE}vllm.patches = {list(patches)}\n", patches)
    images.add("child", 'extends = "d"')
    line = 'remove_patches = ["fix", "hook"]'
    assert line in upgrade("--vllm=1.2", device="child", expect=4).err
    images.add("child", f'extends = "d"\n[vllm]\n{line}')
    upgrade("--vllm=1.2", "--dry-run", device="child")


@pytest.fixture
def fixed_release(upgrade, site_mirror):
    """The words to try a release that has the change in fix.patch."""
    site_mirror.publish(stub_release("1.3"))
    return "--vllm=1.3"


def test_it_offers_to_drop_a_patch_that_the_release_has(upgrade, fixed_release):
    outcome = upgrade(fixed_release, expect=4)
    assert "already has `fix`. To drop that from the device, give `--drop-upstream-patches`." in outcome.out
    assert "give --drop-upstream-patches" in outcome.err


def test_a_dry_run_says_which_patches_would_be_dropped(upgrade, fixed_release):
    words = [fixed_release, "--dry-run", "--drop-upstream-patches"]
    assert upgrade(*words, "--json")["dropped_patches"] == ["fix"]
    assert "To be dropped from the device" in upgrade(*words).out


def test_no_patch_is_dropped_if_the_upgrade_fails(upgrade, fixed_release):
    assert "No Docker engine" in upgrade(fixed_release, "--drop-upstream-patches", expect=3).err


def test_a_patch_in_conflict_is_never_dropped(upgrade):
    assert upgrade("--vllm=1.4", "--drop-upstream-patches", "--json", expect=4)["dropped_patches"] == []


def test_a_child_that_stays_behind_does_not_lose_the_patch(upgrade, images, fixed_release):
    words = [fixed_release, "--dry-run", "--drop-upstream-patches"]
    images.add("stays", 'extends = "d"\nvllm.version = "1.0"')
    assert "stays inherits fix from d" in upgrade(*words, expect=2).err
    images.add("stays", 'extends = "d"\nvllm.version = "1.0"\nvllm.patches = ["../d/fix.patch"]')
    upgrade(*words)
