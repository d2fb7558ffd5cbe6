import json
import os
from pathlib import Path

import pytest

from support.mirror import tarball, wheel
from support.site import cache_folder, this_site
from unit.patching.made_up_releases import (
    DEVICE,
    RELEASES,
    checker,
    diff,
    hook,
    publish_releases,
)
from vllm_kiln._util.files import file_sha256, source_files
from vllm_kiln._util.platforms import parse_platform
from vllm_kiln.downloads.store import LockedFile
from vllm_kiln.locking.lock_file import BaseContents, Lock, lock_text
from vllm_kiln.locking.lock_inputs import lock_inputs


@pytest.fixture
def mirror(site_mirror):
    publish_releases(site_mirror)
    return site_mirror


@pytest.fixture
def check(kiln, images, mirror):
    return checker(kiln, images)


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
    assert outcome.statuses == statuses
    assert outcome.code == code
    assert all(("a = 7" in found["detail"]) == (version == "1.2") for found in outcome.found)


@pytest.mark.parametrize("device", ["d", "child"])
def test_a_users_patch_out_of_range_fails_at_any_depth(check, images, device):
    images.add("child", 'extends = "d"')
    outcome = check({"fix.patch": diff()}, "--vllm", "latest", device=device)
    assert outcome.code == 4
    assert outcome.statuses == ["conflict"]
    assert not outcome.found[0]["in_range"]
    assert json.loads(outcome.out)["versions"] == {"vllm": "2.0"}


def test_a_second_check_needs_no_index_and_no_archive_is_kept(check, mirror):
    patches = {"fix.patch": diff(), "kit.patch": diff("vendor_kit", "<1.2")}
    first = check(patches, "--vllm", "1.2")
    mirror.files.clear()
    mirror.dates.clear()
    assert check(patches, "--vllm", "1.2").out == first.out
    assert first.statuses == ["changed", "ok"]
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
    assert check(patches).out == first.out
    assert first.statuses == ["ok", "ok"]
    outcome = check({"kit.patch": diff("vendor_kit", ">=2")})
    assert outcome.code == 3
    assert not outcome.found[0]["read"]


def test_a_damaged_download_is_not_cached(check, mirror):
    mirror.damaged.add("vllm-1.0.tar.gz")
    assert check({"fix.patch": diff()}).code == 3
    mirror.damaged.clear()
    assert check({"fix.patch": diff()}).statuses == ["ok"]


def test_another_package_is_read_at_the_pinned_or_chosen_version(check):
    patches = {"kit.patch": diff("vendor_kit")}
    pin = 'python.packages = ["vendor-kit==1.0"]'
    assert check(patches, more=pin).statuses == ["ok"]
    assert check(patches, "--package", "Vendor-Kit==1.2", more=pin).statuses == ["changed"]


def test_torch_comes_from_the_locked_conda_package(check, images, mirror, tmp_path):
    file = "pytorch-1.3-0.tar.bz2"
    mirror.files[file] = tarball({"lib/python3.12/site-packages/torch/core.py": RELEASES["1.3"]})
    (tmp_path / file).write_bytes(mirror.files[file])
    conda = LockedFile(
        name="pytorch", version="1.3", file=f"noarch/{file}", sha256=file_sha256(tmp_path / file)
    )
    folder = images.add("d", DEVICE)
    platform = parse_platform(None)
    base = BaseContents(python="3.12", glibc="2.36", packages={"torch": "1.3"})
    lock = Lock(inputs=lock_inputs(images.load("d"), platform, this_site()), base=base, conda=[conda])
    (folder / f"linux-{platform.architecture}.lock").write_text(lock_text(lock))

    images.add("child", 'extends = "d"')
    unread = check({"hook.py": hook("torch", versions={"torch": ">=2"})}, device="child")
    assert unread.code == 4
    assert not unread.found[0]["read"]
    assert not unread.found[0]["in_range"]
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
    assert listed["packages"] == ["vllm"]
    assert listed["targets"] == ["vllm/v1/new.py"]

    name, content = wheel("ours", "1", files={"v1/__init__.py": ""})
    images.add("d", "", {name: content})
    outcome = check({"fix.patch": new_file}, more=f'python.packages = ["{name}"]')
    assert "v1 was not read" in outcome.found[0]["detail"]


def test_what_cannot_be_read_is_never_ok_and_hides_no_fault(check):
    patches = {"sdk.patch": diff("closed_sdk"), "hook.py": hook("vllm", "closed_sdk")}
    outcome = check(patches)
    assert outcome.code == 0
    assert outcome.statuses == ["missing", "missing"]
    assert all(not found["read"] and "closed_sdk was not read" in found["detail"] for found in outcome.found)
    outcome = check(patches, "--vllm", "1.4", "--patch", "hook")
    assert outcome.code == 4
    assert outcome.statuses == ["changed"]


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
    assert outcome.code == code
    assert outcome.out == ""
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
