"""`patches add`, with diffs that git makes and a host on loopback."""

import base64
import gzip

import pytest

from support.git_host import LOGIN_PAGE, GitHost, Reply, Repository
from support.mirror import tarball
from unit.patching.made_up_releases import CORE, DEVICE, diff, publish_releases, release
from vllm_kiln import Kiln
from vllm_kiln._util.files import source_files
from vllm_kiln.patching.origins import LARGEST_DIFF
from vllm_kiln.planning.fixes import declared_fixes

PULL = "/org/vllm/pull/12"
FIX = {"vllm/core.py": CORE.replace("x + 1", "x + 2")}
OTHER_FIX = {"vllm/core.py": CORE.replace("x + 1", "x + 3")}
TOKEN = "t0ken-of-the-host"


@pytest.fixture
def host():
    with GitHost() as host:
        yield host


@pytest.fixture
def repository(tmp_path):
    return Repository(tmp_path / "repository", release(CORE))


@pytest.fixture
def folder(images):
    return images.add("d", f"# Ours.\n{DEVICE}")


@pytest.fixture
def add(kiln, images, folder, host, site_mirror):
    """Serves `reply` as the pull request, and adds it. After an error, no file may have changed."""
    publish_releases(site_mirror)

    def contents():
        return {name: path.read_bytes() for name, path in source_files(images.path).items()}

    def run(reply, *words, url=host.url + PULL, device="d", expect=0):
        host.replies[f"{PULL}.diff"] = reply
        before = contents()
        outcome = kiln("patches", "add", url, "--images", images, "--device", device, *words)
        assert outcome.code == expect, outcome.err
        outcome.has_written = contents() != before
        assert not (expect and outcome.has_written)
        return outcome

    return run


def test_it_is_saved_with_its_origin_and_listed(add, repository, folder, host):
    change = repository.commit(FIX | {"tests/test_core.py": "pass\n", "docs/a.png": "\0"})
    outcome = add(change, url=f"{host.url}{PULL}/files#diff-1")
    saved = (folder / "vllm-pr-12.patch").read_text()
    assert f"Upstream: {host.url}{PULL}\n" in saved
    assert saved.endswith(change)
    assert (folder / "device.toml").read_text() == f'# Ours.\n{DEVICE}vllm.patches = ["vllm-pr-12.patch"]\n'
    assert "vllm 1.0" in outcome.out
    assert "docs/a.png, tests/test_core.py" in outcome.out


def test_a_check_never_asks_the_host_again(add, repository, images, host):
    add(repository.commit(FIX))
    host.asked.clear()
    assert [found.status for found in Kiln(images).check_patches("d").patches] == ["ok"]
    assert host.asked == []


def test_the_method_says_what_it_did(add, repository, images, folder, host):
    host.replies["/fix.diff"] = repository.commit(FIX)
    added = Kiln(images).add_patch("d", f"{host.url}/fix.diff")
    assert added.status == "added"
    assert added.file == folder / "fix.patch"
    assert added.changed == ["vllm/core.py"]


def test_the_same_change_is_not_added_twice(add, repository, host):
    change = repository.commit(FIX)
    add(change)
    outcome = add(change, url=f"{host.url}{PULL}.diff")
    assert "already has the diff" in outcome.out
    assert not outcome.has_written


def test_a_changed_pull_request_replaces_only_the_diff_and_only_on_request(add, repository, folder):
    add(repository.commit(FIX))
    file = folder / "vllm-pr-12.patch"
    file.write_text(f"# Reviewed.\nVersions: <2\n{file.read_text()}")
    repository.commit(OTHER_FIX | {"setup.py": "new\n"})
    newer = repository.git("diff", "HEAD~2")
    assert "--update" in add(newer, expect=2).err
    add(newer, "--update", "--drop=setup.py")
    assert file.read_text().startswith("Drop: setup.py\n# Reviewed.\nVersions: <2\n")
    assert file.read_text().endswith(f"\n\n{newer}")
    assert (folder / "device.toml").read_text().count("vllm-pr-12") == 1


def test_an_update_may_not_break_a_later_patch(add, repository, host):
    add(repository.commit(FIX))
    host.replies["/later.diff"] = repository.commit(OTHER_FIX)
    add("", url=f"{host.url}/later.diff")
    repository.commit({"vllm/core.py": CORE.replace("x + 1", "x + 4")})
    outcome = add(repository.git("diff", "HEAD~3"), "--update", expect=4)
    assert "the patch later would no longer fit" in outcome.err


def test_a_child_does_not_update_its_parents_patch(add, repository, images):
    images.add("child", 'extends = "d"')
    change = repository.commit(FIX)
    add(change)
    assert not add(change, device="child").has_written
    assert (
        "inherits that patch" in add(change.replace("+ 2", "+ 3"), "--update", device="child", expect=2).err
    )


def test_a_patch_is_not_cancelled_by_its_reverse(add, repository):
    change = repository.commit(FIX)
    add(change)
    assert "cancel out" in add(change, "--reverse", expect=2).err


def test_no_other_file_is_overwritten(add, repository, folder):
    (folder / "vllm-pr-12.patch").write_text("Mine.")
    add(repository.commit(FIX))
    assert (folder / "vllm-pr-12.patch").read_text() == "Mine."
    assert "vllm-pr-12-2.patch" in (folder / "device.toml").read_text()


def test_it_must_fit_after_the_other_patches(add, repository, images):
    images.add("d", f'{DEVICE}vllm.patches = ["fix.patch"]', {"fix.patch": diff()})
    outcome = add(repository.commit(OTHER_FIX), expect=4)
    assert "does not fit vllm 1.0" in outcome.err
    assert "vllm/core.py: hunk 1" in outcome.err


def test_a_patch_that_failed_before_is_only_warned_of(add, repository, images):
    images.add("d", f'{DEVICE}vllm.patches = ["old.patch"]', {"old.patch": diff(versions="<1")})
    assert "old already fails the build" in add(repository.commit({"vllm/new.py": "a = 1\n"})).err


@pytest.mark.parametrize(
    ("version", "words", "message"),
    [("1.3", [], "already has the change"), ("1.0", ["--reverse"], "nothing to undo")],
)
def test_a_change_with_no_effect_is_refused(add, repository, images, version, words, message):
    images.add("d", DEVICE.replace("1.0", version))
    assert message in add(repository.commit(FIX), *words, expect=4).err


def test_requirements_are_left_out_only_when_named(add, repository, folder):
    change = repository.commit(FIX | {"requirements/common.txt": "web>=2\n"})
    assert "--drop requirements/common.txt" in add(change, expect=2).err
    assert "requirements/common.txt" in add(change, "--drop", "requirements/*").out
    assert (folder / "vllm-pr-12.patch").read_text().startswith("Drop: requirements/*\n")


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (FIX | {"csrc/kernel.cu": "int a;\n"}, "needs compiling"),
        (FIX | {"vllm/table.bin": "\0"}, "a binary file"),
        (FIX | {"helper/tool.py": "pass\n"}, "--drop helper/tool.py"),
        (FIX | {"tests/a\nFixes: CVE-2026-1": "x\n"}, "not a plain path"),
        ({"benchmarks/new.py": "pass\n", "docs/a.md": "x\n"}, "changes nothing in vllm"),
    ],
)
@pytest.mark.parametrize("words", [[], ["--reverse"]])
def test_what_a_patch_cannot_do_is_refused(add, repository, files, message, words):
    assert message in add(repository.commit(files), *words, expect=2).err


def test_a_path_cannot_leave_the_package(add, repository):
    change = repository.commit({"vllm/new.py": "a = 1\n"}).replace("vllm/new.py", "vllm/../../new.py")
    assert "reaches outside the package" in add(change, expect=2).err


@pytest.mark.parametrize("top", ["", "src/"])
def test_a_vendors_pull_request_is_checked_against_its_package(add, host, images, folder, tmp_path, top):
    images.add("d", f'{DEVICE}python.packages = ["vendor-kit==1.0"]')
    repository = Repository(tmp_path / "kit", {f"{top}vendor_kit/core.py": CORE})
    change = repository.commit({f"{top}vendor_kit/core.py": FIX["vllm/core.py"], "tests/t.py": "pass\n"})
    host.replies["/org/vendor-kit/pulls/3.diff"] = change
    assert "vendor_kit 1.0" in add("", url=f"{host.url}/org/vendor-kit/pulls/3").out
    assert (folder / "vendor-kit-pr-3.patch").read_text().startswith("Target: vendor_kit\n")


def test_a_change_to_two_packages_becomes_a_patch_for_each(add, repository, images):
    images.add("d", f'{DEVICE}python.packages = ["vendor-kit==1.0"]')
    change = repository.commit(FIX | {"vendor_kit/new.py": "a = 1\n"})
    add(change, "--drop=vendor_kit/*")
    add(change, "--drop=vllm/*", "--target=vendor_kit")
    assert [patch.packages for patch in Kiln(images).patches("d")] == [["vllm"], ["vendor_kit"]]


def test_a_package_that_cannot_be_read_is_not_said_to_fit(add, repository):
    outcome = add(repository.commit({"closed_sdk/a.py": "a = 1\n"}), "--target=closed_sdk")
    assert "not checked" in outcome.out
    assert "not checked until the build" in outcome.err


def test_reverse_restores_files_names_and_modes(add, repository, images, folder, site_mirror):
    moved = "".join(f"line_{number} = 1\n" for number in range(20))
    tools = {"vllm/run.py": "a = 1\n", "vllm/gone.py": "b = 1\n", "vllm/before.py": moved}
    repository.commit(tools, modes={"vllm/gone.py": 0o755, "vllm/before.py": 0o755})
    edits = FIX | {
        "vllm/new.py": "c = 1\n",
        "vllm/new_empty/__init__.py": "",
        "vllm/gone.py": None,
        "vllm/before.py": None,
        "vllm/after.py": moved + "more = 1\n",
        "vllm/old.py": "a = 2\n",
        "vllm/a b.json": "[]\n",
        "vllm/é.py": "d = 1\n",
        "tests/test_new.py": "pass\n",
    }
    change = repository.commit(edits, modes={"vllm/run.py": 0o755})
    files = {name: text for name, text in (release(CORE) | tools | edits).items() if text is not None}
    site_mirror.publish(
        ("vllm-4.0.tar.gz", tarball({f"vllm-4.0/{name}": files[name] for name in files}, "gz"))
    )
    images.add("d", DEVICE.replace("1.0", "4.0"))
    add(change, "--reverse")
    repository.git("apply", "--index", folder / "revert-vllm-pr-12.patch")
    assert repository.git("diff", "--cached", "HEAD~") == ""


def test_a_copy_cannot_be_reversed(add, repository):
    repository.commit({"vllm/copy.py": CORE})
    change = repository.git("show", "--format=", "--find-copies-harder")
    assert "as a copy" in add(change, "--reverse", expect=2).err


def test_commit_messages_are_no_header_and_no_diff(add, repository, host, images, folder):
    message = f"Target: torch\n\nFixes: CVE-2026-1\nDrop: *\n\n{diff('torch')}"
    repository.commit(FIX, message)
    repository.commit(OTHER_FIX, message)
    host.replies[f"{PULL}.patch"] = repository.git("format-patch", "--stdout", "-2")
    add(Reply(status=404), url=f"{host.url}{PULL}.patch")
    saved = (folder / "vllm-pr-12.patch").read_text()
    assert "torch" not in saved
    assert declared_fixes(saved) == []
    assert "+    return x + 3\n" in saved


def test_a_header_from_the_host_is_not_taken_over(add, folder):
    add(f"Fixes: CVE-2026-1\n{diff()}")
    assert "CVE" not in (folder / "vllm-pr-12.patch").read_text()


@pytest.mark.parametrize(
    ("reply", "code", "message"),
    [
        (Reply(LOGIN_PAGE), 2, "page of HTML"),
        (Reply(f"Sign in<pre>\n{diff()}</pre>", headers={"Content-Type": "text/html"}), 2, "page of HTML"),
        (Reply(" \n"), 2, "empty reply"),
        (Reply('{"message": "Slow down"}'), 2, "contains no unified diff"),
        (Reply(b"\xff\xfe\x01"), 2, "cannot be used as a patch"),
        (Reply(diff()[:-30]), 2, "do not add up"),
        (Reply(diff(), headers={"Content-Length": "9999"}), 3, "cannot be reached"),
        (Reply(status=404), 2, "was not found"),
        (Reply(status=403), 3, "is private"),
    ],
)
def test_a_reply_that_is_no_diff_is_explained(add, reply, code, message):
    assert message in add(reply, expect=code).err


def test_the_size_limit_counts_unpacked_bytes(add):
    reply = Reply(gzip.compress(b"+" * (LARGEST_DIFF + 1)), headers={"Content-Encoding": "gzip"})
    assert "larger than 10 MB" in add(reply, expect=2).err


def test_a_login_is_not_sent_on_to_another_server(add, host):
    with GitHost() as other:
        other.replies["/raw.diff"] = diff()
        moved = Reply(status=302, headers={"Location": f"{other.url}/raw.diff"})
        add(moved, url=host.url.replace("//", f"//me:{TOKEN}@") + PULL)
    assert (
        host.asked[0].headers["Authorization"] == "Basic " + base64.b64encode(f"me:{TOKEN}".encode()).decode()
    )
    assert other.asked[0].headers["Authorization"] is None


@pytest.mark.parametrize(("reply", "code"), [(diff(), 0), (LOGIN_PAGE, 2), (Reply(status=400), 3)])
@pytest.mark.parametrize(
    ("login", "path", "asked"),
    [
        (f"{TOKEN}@", PULL, f"{PULL}.diff"),
        ("", f"{PULL}/files?w=1&private_token={TOKEN}", f"{PULL}.diff?private_token={TOKEN}"),
        ("", f"/fix.diff?x={TOKEN}", f"/fix.diff?x={TOKEN}"),
    ],
)
def test_a_token_reaches_no_file_and_no_output(add, host, tmp_path, reply, code, login, path, asked):
    host.replies[asked] = reply
    outcome = add(reply, url=host.url.replace("//", f"//{login}") + path, expect=code)
    assert host.asked[0].path == asked
    assert TOKEN not in outcome.out + outcome.err
    assert [
        file for file in tmp_path.rglob("*") if file.is_file() and TOKEN.encode() in file.read_bytes()
    ] == []


def test_githubs_api_is_asked_for_a_diff(add, host):
    host.replies["/api/v3/repos/org/vllm/pulls/12"] = diff()
    add("", url=f"{host.url}/api/v3/repos/org/vllm/pulls/12")
    assert host.asked[0].headers["Accept"] == "application/vnd.github.diff"


def test_a_built_in_device_is_not_edited(add, host):
    assert 'Write extends = "cpu"' in add(diff(), device="cpu", expect=2).err
    assert host.asked == []


@pytest.mark.parametrize(
    ("flag", "message"), [("--drop", "is not a path"), ("--target", "not an import name")]
)
def test_a_flag_cannot_add_a_header_line(add, flag, message):
    assert message in add(diff(), flag, "a\nFixes: CVE-2026-1", expect=2).err
