"""What a build is given is read once, and all of it is in the keys."""

import io
import os
import random
import shutil
import zipfile
from pathlib import Path

import pytest

from support.fake_builds import BASE, LoadingApi, RecordedSteps
from support.mirror import wheel
from support.site import cache_folder, locker, this_site
from vllm_kiln import Kiln
from vllm_kiln._util.platforms import parse_platform
from vllm_kiln.building.builder import build_image
from vllm_kiln.devices.values import package_name
from vllm_kiln.engine.client import Engine
from vllm_kiln.errors import BuildError, UsageError
from vllm_kiln.locking.lock_file import BaseContents
from vllm_kiln.planning.input_hash import current_input_hash, input_hash
from vllm_kiln.planning.plan import make_plan, plan_image

AMD64 = parse_platform("amd64")
CONTENTS = BaseContents(python="3.12.0", glibc="2.35", packages={})
DEVICE = """
    base.image = "card"
    template = "blocks.j2"
    vllm = { version = "0.32.0", source = "base", patches = ["fix.patch"] }
    python.packages = ["web", "mine-1-py3-none-any.whl"]
    system.apt = ["g++"]
    steps = [{ source = "tree", env = { MODE = "fast" } }, { script = "finish.sh" }]
    env.TZ = "UTC"
"""
FILES = {
    "blocks.j2": "{% block before_user %}RUN true{% endblock %}",
    "fix.patch": "--- a/vllm/a.py\n+++ b/vllm/a.py\n@@ -1 +1 @@\n-a\n+b\n",
    "finish.sh": "true\n",
    **{f"tree/{name}": name for name in ("setup.py", "pkg/a.py", "pkg/b.py", "pkg/data/c.txt")},
    "shared/d.py": "d",
    **dict([wheel("mine", "1")]),
}


@pytest.fixture(autouse=True)
def steps(monkeypatch):
    return RecordedSteps(monkeypatch)


@pytest.fixture
def mirror(site_mirror, monkeypatch):
    """No package here needs another, and each has one version, so uv is not asked."""
    versions = {"uv": "0.13.0", "web": "1.0"}
    site_mirror.publish(wheel("uv", versions["uv"], files={"bin/uv": "the installer"}))
    site_mirror.publish(wheel("web", versions["web"]))

    def resolve_versions(question, store):
        asked = {package_name(line) for lines in question.requirements.values() for line in lines}
        return {name: versions[name] for name in asked} | {
            it.name: it.version for it in question.local_wheels
        }

    monkeypatch.setattr("vllm_kiln.locking.resolving.resolve_versions", resolve_versions)


@pytest.fixture
def folder(images, mirror):
    return images.add("mine", DEVICE, FILES)


def planned(images):
    return plan_image(images.load("mine"), AMD64)


def prepared(draft):
    return make_plan(draft.inputs, locker(draft.device).current(CONTENTS, locked=False), {"A": "1"})


def built(draft, api=None, **options):
    return build_image(Engine(api or LoadingApi(), this_site()), prepared(draft), BASE, **options)


def append(path, text):
    path.write_text(path.read_text() + text)


def edits(folder, chance, word):
    """Each changes one input."""
    tree = folder / "tree"
    file = chance.choice([path for path in sorted(tree.rglob("*.*")) if not path.is_symlink()])
    place = chance.choice([tree, tree / "pkg", tree / "pkg/data"]) / word

    def device(old, new):
        (folder / "device.toml").write_text((folder / "device.toml").read_text().replace(old, new))

    return [
        lambda: append(file, word),
        lambda: file.chmod(file.stat().st_mode ^ 0o100),
        lambda: file.rename(place.with_suffix(".py")),
        lambda: place.touch(),
        lambda: place.mkdir(),
        lambda: place.symlink_to(folder / "shared/d.py"),
        lambda: place.symlink_to(folder / "shared"),
        lambda: append(folder / "shared/d.py", word),
        lambda: append(folder / "finish.sh", word),
        lambda: (folder / "finish.sh").chmod((folder / "finish.sh").stat().st_mode ^ 0o100),
        lambda: append(folder / "fix.patch", f"{word}\n"),
        lambda: (folder / "blocks.j2").write_text(FILES["blocks.j2"].replace("true", word)),
        lambda: (folder / "mine-1-py3-none-any.whl").write_bytes(wheel("mine", "1", files={"m.py": word})[1]),
        lambda: device('MODE = "', f'MODE = "{word}'),
        lambda: device('TZ = "', f'TZ = "{word}'),
        lambda: device('apt = ["', f'apt = ["{word}'),
    ]


def test_whatever_changes_a_layer_changes_its_key(images, folder):
    chance = random.Random(7)
    image_ids = set()
    hashes = set()
    (folder / "tree/linked").symlink_to("../shared")
    count = len(edits(folder, chance, "x"))
    for turn, number in enumerate([None, *chance.sample(range(count), count)]):
        if number is not None:
            edits(folder, chance, f"w{turn}")[number]()
        draft = planned(images)
        image_id = built(draft).image.id
        assert image_id == built(draft, no_cache=True).image.id, number
        image_ids.add(image_id)
        hashes.add(current_input_hash(draft.inputs, this_site()))
    assert len(image_ids) == count + 1
    assert len(hashes) == count + 1


def test_times_and_the_umask_change_no_key(images, folder, steps):
    before = built(planned(images)).image.id
    for path in (path for path in folder.rglob("*") if path.is_file()):
        os.utime(path, (1, 1))
        path.chmod(0o660)
    steps.given.clear()
    assert built(planned(images)).image.id == before
    assert steps.given == {}


def test_an_edit_during_the_build_reaches_neither_the_image_nor_its_hash(images, folder):
    untouched = built(planned(images))
    expected = current_input_hash(planned(images).inputs, this_site())
    plan = prepared(planned(images))
    for name in ("finish.sh", "fix.patch", "blocks.j2", "device.toml"):
        append(folder / name, "\n# edited\n")
    for name in ("linux-amd64.lock", "mine-1-py3-none-any.whl", "tree/new.py"):
        (folder / name).write_text("edited")
    again = build_image(Engine(LoadingApi(), this_site()), plan, BASE, no_cache=True)
    assert again.image.id == untouched.image.id
    assert input_hash(plan.inputs, plan.lock.inputs, plan.lock, "") == expected


def test_a_build_that_writes_its_lock_has_the_hash_of_the_next_plan(images, folder):
    plan = prepared(planned(images))
    expected = current_input_hash(planned(images).inputs, this_site())
    assert input_hash(plan.inputs, plan.lock.inputs, plan.lock, "") == expected


def test_a_layers_size_is_compared_with_the_last_builds(images, folder):
    assert {layer.growth for layer in built(planned(images)).layers} == {None}
    append(folder / "finish.sh", "12345")
    layers = {layer.name: layer for layer in built(planned(images)).layers}
    assert layers["base"].growth == 0
    assert layers["step-2"].growth == 5
    assert layers["step-2"].changed == ["finish.sh"]


def test_an_edited_entry_of_files_is_named_by_its_target(images, folder):
    append(folder / "device.toml", 'files."/opt/team/chat.jinja" = "chat.txt"')
    for text in ("one", "two"):
        (folder / "chat.txt").write_text(text)
        layers = {layer.name: layer for layer in built(planned(images)).layers}
    assert layers["files"].changed == ["chat.jinja"]


def test_the_engine_is_sent_only_the_layers_that_it_lacks(images, folder):
    api = LoadingApi()
    first = built(planned(images), api)
    assert api.layers_sent == len(first.image.layers) - 1
    api.layers_sent = 0
    append(folder / "fix.patch", "\n")
    built(planned(images), api)
    assert api.layers_sent == 2  # Those of the patches and the plugin.


@pytest.mark.parametrize("damage", [lambda data: data[:-1], lambda data: data[:20] + b"X" + data[21:], None])
@pytest.mark.parametrize("kind", ["blobs", "steps"])
def test_a_damaged_store_is_found_and_made_again(images, folder, kind, damage):
    sound = built(planned(images))
    for path in cache_folder("layer-store", kind).iterdir():
        path.write_bytes(damage(path.read_bytes())) if damage else path.unlink()
    assert built(planned(images)).image.id == sound.image.id


def test_the_layers_that_the_engine_has_need_no_blobs(images, folder, steps):
    api = LoadingApi()
    built(planned(images), api)
    shutil.rmtree(cache_folder("layer-store", "blobs"))
    steps.given.clear()
    append(folder / "fix.patch", "\n")
    built(planned(images), api)
    assert list(steps.given) == ["patches", "plugin"]


@pytest.mark.parametrize(
    "edit", [Path.unlink, lambda f: f.write_text(""), lambda f: f.write_text("pkg/A.py")]
)
def test_an_edit_to_a_tree_during_the_build_stops_it(images, folder, edit):
    plan = planned(images)
    edit(folder / "tree/pkg/a.py")
    with pytest.raises(BuildError, match=r"pkg/a.py changed after"):
        built(plan)


@pytest.mark.parametrize("damage", [lambda data: data[:-1], lambda data: b"X" + data[1:], None])
def test_damaged_cache_files_are_fetched_or_made_again(images, folder, steps, damage):
    sound = built(planned(images))
    cached = [path for kind in ("downloads", "programs") for path in cache_folder(kind).iterdir()]
    for path in (path for path in cached if path.suffix != ".seal"):
        path.write_bytes(damage(path.read_bytes())) if damage else path.unlink()
    assert built(planned(images), no_cache=True).image.id == sound.image.id
    assert steps.file("/uv") == b"the installer"
    assert zipfile.ZipFile(io.BytesIO(steps.file("plugin.whl"))).testzip() is None


def test_every_entry_of_a_tree_is_rendered_or_named(kiln, images, folder, tmp_path):
    tree, out = folder / "tree", tmp_path / "out/mine/step-1/source/tree"
    (tree / "empty").mkdir()
    (tree / "setup.py").chmod(0o700)
    os.mkfifo(tree / "pipe")
    for name, target in {"linked": "../shared", "dangling": "gone", "up": "..", "loop": "loop"}.items():
        (tree / name).symlink_to(target)
    render = ("render", "--images", images, "--device", "mine", "--out", tmp_path / "out")
    outcome = kiln(*render)
    assert [
        name for name in ("pipe", "dangling", "up", "loop") if f"{name} is left out" not in outcome.err
    ] == []
    assert sorted(path.name for path in out.iterdir()) == ["empty", "linked", "pkg", "setup.py"]
    assert ((out / "linked/d.py").read_text(), (out / "setup.py").stat().st_mode & 0o777) == ("d", 0o755)
    (tree / "empty").rmdir()
    shutil.rmtree(tree / "pkg")
    kiln(*render)
    assert sorted(path.name for path in out.iterdir()) == ["linked", "setup.py"]


def test_locked_and_no_cache_reach_the_stand_in(images, monkeypatch):
    def stand_in_build(**options):
        Kiln(images).build("mine", rehearse=True, platform="amd64", **options)

    def stop(engine, plan, root, builder, no_cache):
        raise BuildError(f"{plan.device.name}, no_cache={no_cache}")

    monkeypatch.setattr("vllm_kiln.building.bases.build_image", stop)
    LoadingApi().connected(monkeypatch)
    monkeypatch.setattr("vllm_kiln.locking.system_root.SystemRoot.image", lambda *_, **__: BASE)
    images.add("mine", 'extends = "mlu370"')
    with pytest.raises(BuildError, match=r"vllm-0.6, no_cache=True"):
        stand_in_build(locked=True, no_cache=True)
    images.add("vllm-0.6", 'extends = "vllm-0.6"\npython.packages = ["web"]')
    with pytest.raises(UsageError, match=r"vllm-0.6/linux-amd64.lock is missing"):
        stand_in_build(locked=True)
