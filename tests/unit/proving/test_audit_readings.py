"""An audit that takes over an earlier audit's readings must say what a full audit says."""

import hashlib
import io
import json
import os
import posixpath
import random
import shutil
import struct
import sys
import tarfile
from importlib.util import MAGIC_NUMBER
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest

from vllm_kiln._util.cache import Cache
from vllm_kiln.engine.client import Image as EngineImage
from vllm_kiln.engine.containers import Output
from vllm_kiln.evidence.records import Evidence
from vllm_kiln.oci.store import LayerStore, StepResult
from vllm_kiln.oci.tars import file_header, folder_header, read_entries
from vllm_kiln.proving import auditing, layer_changes
from vllm_kiln.proving.layer_changes import changes_between, stored_record
from vllm_kiln_plugin.audit import checks, files, readings
from vllm_kiln_plugin.audit.image import Image
from vllm_kiln_plugin.audit.readings import Readings

FOLDER = None
TAG = sys.implementation.cache_tag
PROTECTED = ["site/torch/a.so", "site/torch/lib/b.so", "site/torch/lib/c.so"]
SOURCES = ["site/vllm/__init__.py", "site/vllm/core/x.py", "site/vllm_kiln_plugin/__init__.py"]
SPEC = {
    "vllm": {"version": "1", "local_version": "", "patches": []},
    "python": {"exclude": [], "forbidden": [], "protected": ["torch"]},
    "serve": {"user": "10001"},
}


def bytecode_path(source):
    folder, name = posixpath.split(source)
    return f"{folder}/__pycache__/{name[:-3]}.{TAG}.pyc"


def file(content, time=100):
    return tarfile.REGTYPE, content, time


def bytecode(time):
    return file(struct.pack("<4sIII", MAGIC_NUMBER, 0, time, len(b"good")))


def link(path, target):
    return tarfile.SYMTYPE, posixpath.relpath(target, posixpath.dirname(path)), 100


def record(**content):
    return file(json.dumps({"format": 1, **content}).encode())


def entry(path, node):
    if node is FOLDER:
        return folder_header(path), None
    kind, content, time = node
    header = file_header(path, len(content) if kind == tarfile.REGTYPE else 0)
    header.type = kind
    header.mtime = time
    if kind == tarfile.REGTYPE:
        return header, io.BytesIO(content)
    header.linkname = content
    return header, None


class Layers:
    def __init__(self, folder):
        self.store = LayerStore(Cache(folder / "cache", folder / "state"))
        self.root = folder / "root"
        self.made = {}

    def add(self, nodes, with_parents=True):
        nodes = dict(nodes)
        for path in list(nodes) if with_parents else ():
            parent = posixpath.dirname(path)
            while parent:
                nodes[parent] = FOLDER
                parent = posixpath.dirname(parent)
        layer = self.store.add((entry(path, nodes[path]) for path in sorted(nodes)), "test")
        self.store.remember(layer.diff_id[7:], StepResult(layers=[layer]))
        self.made[layer.diff_id] = layer
        return layer.diff_id

    def unpack(self, diff_ids):
        remove(self.root)
        self.root.mkdir()
        for diff_id in diff_ids:
            with self.store.blob_path(self.made[diff_id]).open("rb") as blob:
                entries = [(header, content and content.read()) for header, content in read_entries(blob)]
            for header, content in entries:
                self._apply(header, content)

    def _apply(self, header, content):
        path = self.root / header.name
        if path.name == ".wh..wh..opq":
            shutil.rmtree(path.parent)
            path.parent.mkdir()
        elif path.name.startswith(".wh."):
            remove(path.with_name(path.name[4:]))
        elif header.isdir():
            if path.is_symlink() or not path.is_dir():
                remove(path)
                path.mkdir()
        elif header.issym():
            remove(path)
            path.symlink_to(header.linkname)
        else:
            remove(path)
            path.write_bytes(content)
            os.utime(path, (header.mtime, header.mtime))

    def audit(self, known):
        root = self.root
        return checks.run(Image(root / "kiln", [str(root / "site")], root, root, 10001, {}, root, known))

    def readings_after(self, packed, old, new):
        changes = changes_between(self.store, old, new)
        folders = [f"{self.root}{path}" for path in changes.folders]
        trees = [f"{self.root}{path}" for path in changes.trees]
        return Readings(packed, folders, trees)


def remove(path):
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


@pytest.fixture
def layers(tmp_path):
    return Layers(tmp_path.resolve())


@pytest.fixture
def base(layers):
    hashes = {str(layers.root / path): hashlib.sha256(b"good").hexdigest() for path in PROTECTED}
    nodes = {
        "kiln/device.json": record(spec=SPEC),
        "kiln/protected.json": record(packages={"torch": {"version": "1", "files": hashes}}),
        "kiln/installed/base.json": record(packages={"torch": "1"}),
        "kiln/installed/dependencies.json": record(packages={}),
        "kiln/installed/vllm.json": record(packages={"vllm": "1"}),
        "site/torch-1.dist-info/METADATA": file(b"Name: torch\nVersion: 1"),
        "site/vllm-1.dist-info/METADATA": file(b"Name: vllm\nVersion: 1"),
    }
    # Links will lead to the spare copies.
    for path in (*PROTECTED, *SOURCES):
        nodes[path] = file(b"good")
    for source in SOURCES:
        nodes[bytecode_path(source)] = bytecode(100)
    nodes |= {f"spare/{path}": node for path, node in nodes.items() if path.startswith("site/")}
    return layers.add(nodes)


def random_edit(chance, path):
    folder = posixpath.dirname(path)
    time = chance.choice([100, 100, 200])
    node = bytecode(time) if path.endswith(".pyc") else file(chance.choice([b"good", b"evil"]), time)
    target = chance.choice([path, folder])
    whiteout = posixpath.join(posixpath.dirname(target), f".wh.{posixpath.basename(target)}")
    edits = [
        {path: node},
        {path: node},
        {f"spare/{path}": node},
        {f"spare/{path}": node},
        {target: link(target, f"spare/{target}")},
        {target: link(target, f"spare/{target}")},
        {whiteout: file(b"")},
        {f"{folder}/.wh..wh..opq": file(b"")},
        {target: FOLDER},
        {folder: file(b"no folder")},
    ]
    return chance.choice(edits)


@pytest.mark.parametrize("seed", range(9))
def test_random_layers_give_the_verdicts_of_a_full_audit(layers, base, seed):
    chance = random.Random(seed)
    # The edits of one run are all near one path, so that they meet each other.
    path = [PROTECTED[1], SOURCES[1], bytecode_path(SOURCES[1])][seed % 3]
    image = [base]
    known = Readings()
    layers.unpack(image)
    layers.audit(known)
    seen = set()
    for _ in range(25):
        above = image[1:]
        if above and chance.random() < 0.25 * len(above):
            del above[chance.randrange(len(above))]
        if chance.random() < 0.8:
            above.insert(chance.randint(0, len(above)), layers.add(random_edit(chance, path)))
        if chance.random() < 0.2:
            chance.shuffle(above)
        known = layers.readings_after(known.packed(), image, [base, *above])
        image = [base, *above]
        layers.unpack(image)
        verdicts = layers.audit(known)
        assert verdicts == layers.audit(Readings())
        seen.add(json.dumps(verdicts))
    assert len(seen) > 1


@pytest.fixture
def hashed(monkeypatch):
    names = []
    sha256 = files._sha256
    monkeypatch.setattr(files, "_sha256", lambda path: names.append(os.path.basename(path)) or sha256(path))
    return names


def first_readings(layers, image):
    known = Readings()
    layers.unpack(image)
    layers.audit(known)
    return known.packed()


def test_only_the_changed_file_is_hashed_again(layers, base, hashed):
    same = {PROTECTED[0]: file(b"good")}
    old = [base, layers.add(same | {PROTECTED[1]: file(b"good")})]
    new = [base, layers.add({"site/added/a.py": file(b"")}), layers.add(same | {PROTECTED[1]: file(b"evil")})]
    packed = first_readings(layers, old)
    hashed.clear()
    layers.unpack(new)
    verdicts = {check["name"]: check for check in layers.audit(layers.readings_after(packed, old, new))}
    assert hashed == ["b.so"]
    assert verdicts["protected"]["status"] == "failed"


@pytest.mark.parametrize("linked", [PROTECTED[1], posixpath.dirname(PROTECTED[1])])
def test_a_change_behind_an_unchanged_link_is_seen(layers, base, linked):
    old = [base, layers.add({linked: link(linked, f"spare/{linked}")})]
    new = [*old, layers.add({f"spare/{PROTECTED[1]}": file(b"evil")})]
    packed = first_readings(layers, old)
    layers.unpack(new)
    verdicts = {check["name"]: check for check in layers.audit(layers.readings_after(packed, old, new))}
    assert "b.so" in verdicts["protected"]["detail"]


def test_readings_that_are_damaged_or_of_other_code_are_not_used(layers, base, hashed, monkeypatch, tmp_path):
    packed = first_readings(layers, [base])
    hashed.clear()
    layers.audit(Readings(packed))
    assert hashed == []
    layers.audit(Readings(packed[:40] + packed[44:]))
    assert len(hashed) == len(PROTECTED)
    (tmp_path / "edited.py").write_text("# Another release")
    monkeypatch.setattr(readings, "__file__", str(tmp_path / "edited.py"))
    layers.audit(Readings(packed))
    assert len(hashed) == 2 * len(PROTECTED)


def test_a_layer_that_cannot_be_compared_gives_no_list_of_changes(layers, monkeypatch):
    assert changes_between(layers.store, [], [f"sha256:{'0' * 64}"]) is None
    orphan = layers.add({"lib/a": file(b"")}, with_parents=False)
    assert changes_between(layers.store, [], [orphan]) is None
    damaged = layers.add({"a": file(b"")})
    layers.store.blob_path(layers.made[damaged]).write_bytes(b"")
    assert changes_between(layers.store, [], [damaged]) is None
    large = layers.add({"a": file(b"12")})
    assert changes_between(layers.store, [], [large]).trees == {"/a"}
    monkeypatch.setattr(layer_changes, "_MOST_BYTES", 1)
    assert changes_between(layers.store, [], [large]) is None


def test_a_source_that_only_got_another_time_is_read_again(layers, base):
    old = [base, layers.add({SOURCES[1]: file(b"good", 100)})]
    new = [base, layers.add({SOURCES[1]: file(b"good", 200)})]
    packed = first_readings(layers, old)
    layers.unpack(new)
    verdicts = {check["name"]: check for check in layers.audit(layers.readings_after(packed, old, new))}
    assert "outdated bytecode" in verdicts["hygiene"]["detail"]


def test_a_hard_link_changes_with_its_target(layers):
    hard_link = {"b": (tarfile.LNKTYPE, "a", 100)}
    old = layers.add({"a": file(b"1")} | hard_link)
    new = layers.add({"a": file(b"2")} | hard_link)
    assert changes_between(layers.store, [old], [new]).trees == {"/a", "/b"}


@pytest.mark.parametrize(
    ("top", "expected"),
    [
        ({"opt/kiln/other.json": file(b"")}, b"lower"),
        ({"opt/kiln/device.json": file(b"upper")}, b"upper"),
        ({"opt/kiln/.wh.device.json": file(b"")}, None),
        ({"opt/.wh..wh..opq": file(b"")}, None),
        ({"opt/kiln": link("opt/kiln", "elsewhere")}, None),
    ],
)
def test_a_record_comes_from_the_last_layer_that_touches_it(layers, top, expected):
    image = [layers.add({"opt/kiln/device.json": file(b"lower")}), layers.add(top)]
    assert stored_record(layers.store, image, "/opt/kiln/device.json") == expected
    assert stored_record(layers.store, [*image, f"sha256:{'0' * 64}"], "/opt/kiln/device.json") is None


def test_only_a_build_that_may_reuse_is_given_the_last_readings(layers, monkeypatch):
    given = []

    def run_to_end(_engine, launch, _seconds):
        given.append(json.loads(launch.mounts[launch.environment[readings.VARIABLE]].read_text()))
        verdicts = [{"name": "vllm", "status": "passed"}]
        return Output(0, json.dumps({"format": 1, "checks": verdicts, "readings": f"reading-{len(given)}"}))

    monkeypatch.setattr(auditing, "run_to_end", run_to_end)
    engine = SimpleNamespace(
        command="docker", site=SimpleNamespace(cache=layers.store.cache, progress=MagicMock())
    )

    def audit(content, reuse):
        layer = layers.add({"opt/kiln/device.json": record(spec=SPEC), "a": file(content)})
        image = EngineImage("it", "sha256:1", 1, "linux/amd64", {}, (), layers=(layer,))
        auditing.audit_own_image(engine, image, Evidence(device="cpu"), reuse=reuse)
        return given[-1]

    assert audit(b"1", reuse=True) == {}
    assert audit(b"2", reuse=True) == {"earlier": "reading-1", "folders": [], "trees": ["/a"]}
    assert audit(b"3", reuse=False) == {}
    logs = [path.read_text() for path in layers.store.cache.root.glob("logs/cpu/*")]
    assert len(logs) == 3
    assert "reading-" not in "".join(logs)
