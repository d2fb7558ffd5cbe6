"""What a build is given is read once, and all of it is in the keys."""

import io
import os
import random
import shutil
import tarfile
import zipfile
from pathlib import Path

import pytest
from docker.errors import ImageNotFound

from support.fake_engine import FakeApi
from support.mirror import wheel
from support.site import cache_folder, locker, this_site
from vllm_kiln import Kiln
from vllm_kiln._util.files import value_sha256
from vllm_kiln._util.platforms import parse_platform
from vllm_kiln.building.bases import ProbedBase
from vllm_kiln.building.builder import ImageBuild
from vllm_kiln.devices.values import package_name
from vllm_kiln.engine.builders import ClassicBuilder
from vllm_kiln.engine.client import Engine, Image
from vllm_kiln.errors import BuildError, UsageError
from vllm_kiln.locking.lock_file import BaseContents
from vllm_kiln.planning.plan import current_input_hash, input_hash, plan_image

AMD64 = parse_platform("amd64")
CONTENTS = BaseContents(python="3.12.0", glibc="2.35", packages={})
BASE = ProbedBase(Image("card", "sha256:1", 1, "linux/amd64", {}, ()), CONTENTS, {"A": "1"})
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


class RecordingEngine(FakeApi):
    """Keeps what it is sent. An image's id is made from its context, as a real one's is."""

    def __init__(self):
        self.ids, self.sent = {}, {}

    def inspect_image(self, reference):
        if reference not in self.ids:
            raise ImageNotFound(reference)
        return {
            "Id": self.ids[reference],
            "Size": len(repr(self.sent.get(reference))),
            "Os": "linux",
            "Architecture": "amd64",
        }

    def build(self, fileobj, query):
        tag = query["t"]
        with tarfile.open(fileobj=fileobj) as context:
            self.sent[tag] = {
                entry.name: (entry.mode, context.extractfile(entry).read() if entry.isfile() else None)
                for entry in context
            }
        self.ids[tag] = f"sha256:{value_sha256(repr(self.sent[tag]))}"
        return [{"stream": "Successfully built"}]

    def file(self, ending):
        return next(
            it[1] for sent in self.sent.values() for name, it in sent.items() if name.endswith(ending)
        )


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


def prepared(plan):
    lock = locker(plan.device).current(CONTENTS, locked=False)
    builder = ClassicBuilder(Engine(RecordingEngine(), this_site()))
    return ImageBuild(BASE.baked_into(plan).with_lock(lock), BASE.image, builder)


def built(plan):
    (build := prepared(plan)).run()
    return build.builder.engine.api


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
    chance, contexts, hashes = random.Random(7), {}, set()
    (folder / "tree/linked").symlink_to("../shared")
    count = len(edits(folder, chance, "x"))
    for turn, number in enumerate([None, *chance.sample(range(count), count)]):
        if number is not None:
            edits(folder, chance, f"w{turn}")[number]()
        engine = built(plan := planned(images))
        assert list(engine.sent)[-1] not in contexts, number
        for tag, context in engine.sent.items():
            assert contexts.setdefault(tag, context) == context, (number, tag)
        hashes.add(current_input_hash(plan, this_site()))
    assert len(hashes) == count + 1


def test_times_and_the_umask_change_no_key(images, folder):
    before = built(planned(images)).sent
    for path in (path for path in folder.rglob("*") if path.is_file()):
        os.utime(path, (1, 1))
        path.chmod(0o660)
    assert built(planned(images)).sent == before


def test_an_edit_during_the_build_reaches_neither_the_image_nor_its_hash(images, folder):
    untouched = built(planned(images)).sent
    expected, plan = current_input_hash(planned(images), this_site()), planned(images)
    build = prepared(plan)
    lock = build.plan.lock
    for name in ("finish.sh", "fix.patch", "blocks.j2", "device.toml"):
        append(folder / name, "\n# edited\n")
    for name in ("linux-amd64.lock", "linux-amd64.base.json", "mine-1-py3-none-any.whl", "tree/new.py"):
        (folder / name).write_text("edited")
    build.run()
    assert (build.builder.engine.api.sent, input_hash(plan, lock.inputs, lock, "")) == (untouched, expected)


def test_a_build_that_writes_its_lock_has_the_hash_of_the_next_plan(images, folder):
    lock = prepared(plan := planned(images)).plan.lock
    assert input_hash(plan, lock.inputs, lock, "") == current_input_hash(planned(images), this_site())


def test_a_layers_size_is_compared_with_the_last_builds(images, folder):
    assert {layer.growth for layer in prepared(planned(images)).run().layers} == {None}
    append(folder / "finish.sh", "12345")
    layers = {layer.name: layer for layer in prepared(planned(images)).run().layers}
    assert (layers["base"].growth, layers["step-2"].growth, layers["step-2"].changed) == (0, 5, ["finish.sh"])


@pytest.mark.parametrize(
    "edit", [Path.unlink, lambda f: f.write_text(""), lambda f: f.write_text("pkg/A.py")]
)
def test_an_edit_to_a_tree_during_the_build_stops_it(images, folder, edit):
    plan = planned(images)
    edit(folder / "tree/pkg/a.py")
    with pytest.raises(BuildError, match=r"pkg/a.py changed after"):
        built(plan)


@pytest.mark.parametrize("damage", [lambda data: data[:-1], lambda data: b"X" + data[1:], None])
def test_damaged_cache_files_are_fetched_or_made_again(images, folder, damage):
    sound = built(planned(images))
    cached = [path for kind in ("downloads", "programs") for path in cache_folder(kind).iterdir()]
    for path in (path for path in cached if path.suffix != ".seal"):
        path.write_bytes(damage(path.read_bytes())) if damage else path.unlink()
    assert built(planned(images)).sent == sound.sent
    assert sound.file("/uv") == b"the installer"
    assert zipfile.ZipFile(io.BytesIO(sound.file("plugin.whl"))).testzip() is None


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

    def stop(build):
        raise BuildError(f"{build.plan.device.name}, no_cache={build.no_cache}")

    monkeypatch.setattr(ImageBuild, "run", stop)
    RecordingEngine().connected(monkeypatch)
    monkeypatch.setattr("vllm_kiln.building.system.System._root", lambda *_, **__: BASE.image)
    images.add("mine", 'extends = "mlu370"')
    with pytest.raises(BuildError, match=r"vllm-0.6, no_cache=True"):
        stand_in_build(locked=True, no_cache=True)
    images.add("vllm-0.6", 'extends = "vllm-0.6"\npython.packages = ["web"]')
    with pytest.raises(UsageError, match=r"vllm-0.6/linux-amd64.lock is missing"):
        stand_in_build(locked=True)
