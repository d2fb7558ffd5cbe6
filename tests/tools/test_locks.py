"""Real uv and real rattler, against a mirror on loopback."""

import json
import os
import re
from pathlib import Path

import pytest

from support.debian_mirror import pin_the_os
from support.mirror import PASSWORD, vllm_release, vllm_tree, wheel
from support.site import locker, this_site
from vllm_kiln.downloads.packages import Packages
from vllm_kiln.errors import BuildError
from vllm_kiln.locking.lock_file import BaseContents, read_lock

PARENT = """
    base.conda = ["python", "pytorch"]
    vllm.version = "0.32.0"
    python = { protected = ["torch"], exclude = ["triton"], forbidden = ["nvidia-*"] }
"""
ABOUT_CONDA = pytest.mark.usefixtures("conda_solved_anew")


@pytest.fixture
def mirror(site_mirror, conda_solved_once, images):
    mirror = site_mirror
    mirror.publish_conda("python", "3.12.0")
    mirror.publish_conda("micromamba", "2.0.0")
    mirror.publish_conda("pytorch", "2.13.0", holds="torch")
    mirror.publish(wheel("uv", "0.13.0"))
    mirror.publish(wheel("torch", "2.13.0", ["nvidia-cublas"]))
    mirror.publish(wheel("torch", "2.14.0"))
    mirror.publish(wheel("nvidia-cublas", "1"))
    mirror.publish(wheel("web", "1.0", ["torch", "triton"]))
    mirror.publish(vllm_release("0.32.0", ["web"]), uploaded="2026-02-01")
    images.add("parent", PARENT)
    return mirror


@pytest.fixture
def lock(kiln, images, mirror):
    def run(device="parent", *options, expect=0):
        outcome = kiln("lock", "--images", images, "--device", device, "--platform", "amd64", *options)
        assert outcome.code == expect, outcome.err
        assert PASSWORD not in outcome.out + outcome.err
        return outcome.err

    return run


def locked(images, device="parent"):
    return {file.name: file.version for file in read_lock(images.path / device / "linux-amd64.lock").python}


def child(images, *packages, files=None):
    return images.add("child", f'extends = "parent"\npython.packages = {json.dumps(packages)}', files)


@ABOUT_CONDA
def test_lock_leaves_out_what_conda_holds_and_what_is_excluded(lock, images, mirror):
    lock()
    assert locked(images) == {"web": "1.0"}
    assert mirror.host not in (images.path / "parent/linux-amd64.lock").read_text()


def test_a_pattern_excludes_every_package_that_it_matches(lock, images, mirror):
    mirror.publish(wheel("kernels", "1.0", ["Kernels_SM80>=1", "kernels-sm89", "kernels-sm90a"]))
    mirror.publish(wheel("kernels-sm90a", "1.0"))
    images.add("child", 'extends = "parent"\npython = { packages = ["kernels"], exclude = ["kernels-sm8*"] }')
    lock("child")
    assert locked(images, "child") == {"web": "1.0", "kernels": "1.0", "kernels-sm90a": "1.0"}


@ABOUT_CONDA
def test_password_reaches_no_file(lock, images):
    lock()
    files = [path for root in (images.path, Path(os.environ["KILN_CACHE_DIR"])) for path in root.rglob("*")]
    assert len(files) > 10
    assert [path for path in files if path.is_file() and PASSWORD.encode() in path.read_bytes()] == []


@pytest.fixture
def downloaded_parent(lock, images):
    lock()
    Packages(this_site()).fetch(read_lock(images.path / "parent/linux-amd64.lock").python)


def test_adding_a_package_asks_no_index_about_the_downloaded_ones(lock, images, mirror, downloaded_parent):
    mirror.publish(wheel("added", "1.0", ["web"]))
    mirror.asked.clear()
    child(images, "added")
    lock("child")
    assert locked(images, "child") == {"added": "1.0", "web": "1.0"}
    assert [path for path in mirror.asked if "web" in path] == []


def test_a_downloaded_package_still_moves_for_an_added_one(lock, images, mirror, downloaded_parent):
    mirror.publish(wheel("web", "2.0"))
    mirror.publish(wheel("added", "1.0", ["web>=2"]))
    child(images, "added")
    lock("child")
    assert locked(images, "child") == {"added": "1.0", "web": "2.0"}


def test_newer_dependency_does_not_move_the_lock_until_asked(lock, images, mirror):
    lock()
    mirror.publish(wheel("web", "2.0"))
    mirror.publish(wheel("extra", "1.0"))
    child(images, "extra")
    lock("child")
    assert locked(images, "child") == {"web": "1.0", "extra": "1.0"}
    assert "web 1.0 -> 2.0" in lock("child", "--upgrade-package", "Web")
    assert locked(images) == {"web": "1.0"}


def test_releases_long_after_vllm_are_passed_over_unless_the_user_asks_for_them(lock, images, mirror):
    mirror.publish(wheel("web", "2.0"), uploaded="2026-06-01")
    mirror.publish(wheel("extra", "1.0"))
    mirror.publish(wheel("extra", "5.0"), uploaded="2026-06-01")
    child(images, "extra")
    lock("child")
    assert locked(images, "child") == {"web": "1.0", "extra": "5.0"}


def test_mirror_without_dates_works(lock, images, mirror):
    mirror.publish(wheel("web", "1.0"), uploaded=None)
    lock()
    assert locked(images) == {"web": "1.0"}


def test_device_that_changes_no_package_uses_its_parents_lock(lock, images):
    lock()
    folder = images.add("child", 'extends = "parent"\nenv.TZ = "UTC"')
    assert "does not pin the OS image" in lock("child", "--check", expect=2)
    pin_the_os(images.path / "parent/linux-amd64.lock")
    lock("child", "--check")
    assert os.listdir(folder) == ["device.toml"]


def test_stale_lock_fails_the_check_and_a_build_in_ci(lock, images, kiln):
    lock()
    folder = child(images, "extra")
    assert "changed: packages" in lock("child", "--check", expect=2)
    build = ("--images", images, "--device", "child", "--platform", "amd64", "--dry-run")
    assert kiln(*build).code == 0
    os.environ["CI"] = "true"
    assert (kiln(*build).code, kiln(*build, "--no-locked").code) == (2, 0)
    assert os.listdir(folder) == ["device.toml"]


def test_local_wheel_is_locked_with_its_needs_and_a_rebuilt_one_is_noticed(lock, images, mirror):
    mirror.publish(wheel("extra", "1.0"))
    name, content = wheel("ours", "0.1+site", ["extra"])
    folder = child(images, f"./wheels/{name}", files={f"wheels/{name}": content})
    lock("child")
    assert locked(images, "child") == {"web": "1.0", "extra": "1.0", "ours": "0.1+site"}
    (folder / "wheels" / name).write_bytes(wheel("ours", "0.1+site")[1])
    assert "local wheels" in lock("child", "--check", expect=2)


@pytest.mark.parametrize(
    ("needs", "named"), [("torch>=2.14", "torch>=2.14"), ("nvidia-cublas", "nvidia-cublas")]
)
def test_wrong_build_fails_naming_who_asked(lock, images, mirror, needs, named):
    mirror.publish(wheel("greedy", "1.0", [needs]))
    folder = child(images, "greedy")
    message = lock("child", expect=4)
    assert "greedy" in message
    assert named in message
    assert os.listdir(folder) == ["device.toml"]


def test_the_files_that_a_trees_requirements_include_are_inputs_of_the_lock(lock, images, mirror):
    for release in (wheel("extra", "1.0"), wheel("web", "2.0")):
        mirror.publish(release)
    included = {"requirements/more.txt": "extra", "requirements/pins.txt": "web<2"}
    tree = vllm_tree(["web", "-r more.txt", "-c pins.txt"]) | included
    files = {f"tree/{name}": text for name, text in tree.items()}
    folder = images.add("child", 'extends = "parent"\nvllm.source = { path = "tree" }', files)
    lock("child")
    assert locked(images, "child") == {"web": "1.0", "extra": "1.0"}
    (folder / "tree/requirements/more.txt").write_text("extra<2")
    assert "changed: vllm requirements" in lock("child", "--check", expect=2)


def test_best_fitting_wheel_is_chosen(lock, images, mirror):
    for tag in (
        "cp311-cp311-manylinux_2_28_x86_64",
        "cp312-cp312-manylinux_2_28_x86_64",
        "cp312-cp312-win_amd64",
    ):
        mirror.publish(wheel("web", "1.0", tag=tag))
    lock()
    assert "cp312-cp312-manylinux_2_28_x86_64" in (images.path / "parent/linux-amd64.lock").read_text()


def test_unknown_package_and_version_are_usage_errors(lock, images):
    child(images, "nonesuch")
    assert "nonesuch" in lock("child", expect=2)
    images.add("child", 'extends = "parent"\nvllm.version = "0.99"')
    assert "nearest versions are 0.32.0" in lock("child", expect=2)


@ABOUT_CONDA
def test_usual_settings_serve_as_well_as_kiln_toml(lock, images, mirror):
    Path(os.environ["KILN_CONFIG"]).write_text("")
    del os.environ["PIP_CONFIG_FILE"]
    (Path.home() / ".config/pip").mkdir(parents=True)
    (Path.home() / ".config/pip/pip.conf").write_text(
        f"[global]\nindex-url = {mirror.index}\ncert = {mirror.ca}\n"
    )
    (Path.home() / ".condarc").write_text(f"channel_alias: {mirror.channel}\n")
    lock()
    assert locked(images) == {"web": "1.0"}


@pytest.mark.parametrize(
    ("old", "new", "remedy"),
    [("ca_bundle", "# ca_bundle", "ca_bundle"), (PASSWORD, "mistyped-word", "password")],
)
@ABOUT_CONDA
def test_untrusted_or_refusing_mirror_says_what_to_supply(lock, old, new, remedy):
    site = Path(os.environ["KILN_CONFIG"])
    site.write_text(site.read_text().replace(old, new))
    assert remedy in lock(expect=3)


def test_damaged_download_is_refused_and_not_kept(lock, images, mirror):
    lock()
    (web,) = read_lock(images.path / "parent/linux-amd64.lock").python
    mirror.damaged.add(web.file)
    with pytest.raises(BuildError, match="is locked"):
        Packages(this_site()).fetch([web])
    assert not Packages(this_site()).path(web.sha256).exists()


def test_a_download_reports_its_bytes_and_how_far_it_is(lock, images, mirror):
    lock()
    found, events = read_lock(images.path / "parent/linux-amd64.lock"), []
    files = [*found.python, found.python_installer]
    Packages(this_site(events.append)).fetch(files)
    assert [event.fraction for event in events] == [0.5, 1]
    assert events[-1].size == sum(len(mirror.files[file.file]) for file in files)


@pytest.mark.parametrize(
    ("package", "lines"),
    [
        ("web==1.0", ["python.packages asks for web==1.0", "vllm 0.32.1 asks for web>=2"]),
        ("old", ["old asks for web<2", "vllm 0.32.1 asks for web>=2"]),
        (
            "torch==2.14.0",
            ["python.packages asks for torch==2.14.0", "(python.protected) asks for torch==2.13.0"],
        ),
    ],
)
def test_a_clash_names_both_requirements_who_asks_and_the_users_file(lock, images, mirror, package, lines):
    mirror.publish(wheel("web", "2.0"))
    mirror.publish(wheel("old", "1", ["web<2"]))
    mirror.publish(vllm_release("0.32.1", ["web>=2"]))
    folder = images.add(
        "child", f'extends = "parent"\nvllm.version = "0.32.1"\npython.packages = ["{package}"]'
    )
    said = lock("child", expect=4)
    assert [line for line in lines if line not in said] == [], said
    assert (said.count("asks for"), "python-packages" in said, "conclude" in said) == (2, False, False), said
    assert f"{folder}/device.toml" in said


@pytest.mark.parametrize(("text", "remedy"), [("<<<<<<< HEAD", "Restore it"), ('{"format": 2}', "Upgrade")])
def test_unreadable_lock_is_explained_and_left_alone(lock, images, text, remedy):
    path = images.path / "parent/linux-amd64.lock"
    path.write_text(text)
    assert remedy in lock(expect=2)
    assert path.read_text() == text


def stepping(images, steps, more=""):
    images.add(
        "child", f'extends = "parent"\nsteps = [{steps}]\n{more}', dict([wheel("mine", "3", ["extra"])])
    )
    return images.path / "child/linux-amd64.lock"


def test_steps_are_locked_in_order_and_only_their_dependencies_go_beneath(lock, images, mirror):
    mirror.publish(wheel("extra", "1.0"))
    mirror.publish(wheel("bare", "1.0", ["torch==1", "absent"]))
    mirror.publish(wheel("card", "1.0", ["bare"]))
    path = stepping(
        images,
        '{package = "bare", no_deps = true}, {package = "card"}, {package = "mine-3-py3-none-any.whl"}',
    )
    lock("child")
    assert [file.name for file in read_lock(path).steps] == ["bare", "card", "mine"]
    assert locked(images, "child") == {"web": "1.0", "extra": "1.0"}
    mirror.publish(wheel("bare", "2.0"))
    lock("child", "--upgrade-package", "web")
    assert read_lock(path).steps[0].version == "1.0"
    assert "bare 1.0 -> 2.0" in lock("child", "--upgrade-package", "bare")


def test_step_may_not_replace_a_protected_package(lock, images):
    stepping(images, '{package = "torch==2.14.0", no_deps = true}')
    assert "torch 2.13.0, which python.protected keeps" in lock("child", expect=4)


@pytest.mark.parametrize("wanted", ["torch", "tor*", "*"])
def test_declared_conflict_resolves_and_waives_nothing_else(lock, images, mirror, wanted):
    for release in (wheel("extra", "1.0"), wheel("extra", "2.0"), wheel("other", "1.0", ["torch<2"])):
        mirror.publish(release)
    mirror.publish(wheel("card", "1.0", ["torch==2.14.0", "extra<2"]))
    declared = f'python.conflicts = ["Card needs {wanted}"]'
    stepping(images, '{package = "card"}')
    assert "card" in lock("child", expect=4)
    stepping(images, '{package = "card"}', declared)
    lock("child")
    assert locked(images, "child") == {"web": "1.0", "extra": "1.0"}
    stepping(images, '{package = "card"}, {package = "other"}', declared)
    assert re.search(r"other\S*( \S+)? asks for torch<2", lock("child", expect=4))


@pytest.mark.parametrize("wanted", ["web", "w*"])
def test_conflict_with_vllm_keeps_the_extras_that_it_asks_for(lock, images, mirror, wanted):
    mirror.publish(wheel("extra", "1.0"))
    mirror.publish(wheel("web", "0.9", ['extra; extra == "standard"']))
    mirror.publish(vllm_release("0.33.0", ["web[standard]>=1"]), uploaded="2026-02-01")
    text = 'extends = "parent"\nvllm.version = "0.33.0"\npython.packages = ["web<1"]\n'
    images.add("child", text)
    assert "vllm" in lock("child", expect=4)
    images.add("child", f'{text}python.conflicts = ["vllm needs {wanted}"]')
    lock("child")
    assert locked(images, "child") == {"web": "0.9", "extra": "1.0"}


def test_higher_version_of_another_flavour_on_a_second_index_does_not_win(lock, images, mirror, new_mirror):
    vendor = new_mirror()
    vendor.publish(wheel("vision", "1.0+cpu", ["torch"]))
    vendor.publish(wheel("torch", "2.15.0+cu130"))
    mirror.publish(wheel("vision", "2.0"))
    mirror.ca.write_text(mirror.ca.read_text() + vendor.ca.read_text())
    with open(os.environ["KILN_CONFIG"], "a") as site:
        site.write(f'extra_python = ["{vendor.index}"]\n')
    child(images, "vision")
    lock("child")
    assert locked(images, "child") == {"web": "1.0", "vision": "1.0+cpu"}


def test_absent_base_is_locked_from_declared_facts_and_refreshed_to_fit_the_real_one(lock, images, mirror):
    mirror.publish(wheel("extra", "1.0"))
    text = """
        vllm = { version = "0.32.0", source = "base" }
        python = { packages = ["web", "extra"], protected = ["torch"], exclude = ["triton"] }
        [base]
        image = "vendor.invalid/card:1"
        requires.torch = "==2.13.0"
    """
    images.add("vendor", text)
    assert "base.python and base.glibc" in lock("vendor", expect=3)
    images.add("vendor", f'{text}python = "3.12"\nglibc = "2.35"')
    lock("vendor")
    assert locked(images, "vendor") == {"web": "1.0", "extra": "1.0"}
    mirror.publish(wheel("extra", "2.0"))

    def on_real_base(torch, locked):
        base = BaseContents(python="3.12.7", glibc="2.35", packages={"torch": torch})
        return locker(images.load("vendor")).current(base, locked=locked)

    assert on_real_base("2.13.0+cpu", locked=True).base.packages == {"torch": "2.13.0"}
    assert on_real_base("2.13.1", locked=False).base.packages == {"torch": "2.13.1"}
    assert locked(images, "vendor") == {"web": "1.0", "extra": "1.0"}


@pytest.mark.parametrize(("needs", "added"), [("kit", {}), ("kit>=2", {"kit": "2.0"})])
def test_a_vendors_own_packages_stay_though_no_index_has_them(images, mirror, needs, added):
    mirror.publish(wheel("kit", "2.0"))
    mirror.publish(wheel("extra", "1.0", [needs, "card-tools"]))
    images.add(
        "vendor",
        'base.image = "vendor.invalid/card:1"\nvllm = { version = "0.32.0", source = "base" }\n'
        'python.packages = ["extra"]',
    )
    base = BaseContents(python="3.12.7", glibc="2.35", packages={"kit": "1.0+card", "card-tools": "3"})
    lock = locker(images.load("vendor")).current(base, locked=False)
    assert {file.name: file.version for file in lock.python} == {"extra": "1.0", **added}


@pytest.mark.parametrize(("pin", "exit_code"), [("2.13.0+cpu", 0), ("2.14.0+cpu", 4), ("2.13.0+cu130", 4)])
def test_condas_torch_meets_a_cpu_wheels_pin_of_the_same_release(lock, images, pin, exit_code):
    name, content = wheel("vllm", "0.32.0+cpu", ["web", f'torch=={pin}; platform_machine == "x86_64"'])
    images.add("wheeled", f'extends = "parent"\nvllm.source = {{ path = "{name}" }}', {name: content})
    assert ("do not fit together" in lock("wheeled", expect=exit_code)) == bool(exit_code)
