"""An engine that takes images as Docker's own store does, and steps that only record what they are given."""

import hashlib
import io
import json
import tarfile

from docker.errors import ImageNotFound
from zlib_ng import gzip_ng

from support.fake_engine import FakeApi
from vllm_kiln.building.capturing import Captured
from vllm_kiln.engine.client import Image
from vllm_kiln.oci.store import LayerStore
from vllm_kiln.oci.tars import file_entries

BASE_LAYER = "sha256:" + "b" * 64
BASE = Image("card", "sha256:" + "1" * 64, 1, "linux/amd64", {}, (), layers=(BASE_LAYER,))


class LoadingApi(FakeApi):
    def __init__(self):
        self.images_by_name = {BASE.id: {"rootfs": {"diff_ids": [BASE_LAYER]}, "config": {}}}
        self.layers_sent = 0
        self.build_output = [{"stream": "Successfully built"}]
        self.networks = []

    def inspect_image(self, reference):
        if reference not in self.images_by_name:
            raise ImageNotFound(reference)
        document = self.images_by_name[reference]
        return {
            "Id": _id_of(document),
            "Size": 1,
            "Os": "linux",
            "Architecture": "amd64",
            "Config": document["config"],
            "RootFS": {"Layers": document["rootfs"]["diff_ids"]},
        }

    def load_image(self, chunks):
        with tarfile.open(fileobj=io.BytesIO(b"".join(chunks))) as archive:
            (listing,) = json.load(archive.extractfile("manifest.json"))
            document = json.load(archive.extractfile(listing["Config"]))
            diff_ids = document["rootfs"]["diff_ids"]
            for count, name in enumerate(listing["Layers"], 1):
                content = archive.extractfile(name).read()
                self.layers_sent += bool(content)
                if not self._has_chain(diff_ids[:count]) and _diff_id(content) != diff_ids[count - 1]:
                    return [{"error": "invalid diffID"}]
        self.images_by_name[listing["RepoTags"][0]] = document
        self.images_by_name[_id_of(document)] = document
        return [{"stream": f"Loaded image: {listing['RepoTags'][0]}\n"}]

    def build(self, context, query):
        """A block changes nothing but a label, which has its text."""
        self.networks.append(query["networkmode"])
        with tarfile.open(fileobj=context) as archive:
            start, _, text = archive.extractfile("Dockerfile").read().decode().partition("\n")
        parent = self.images_by_name.get(start.removeprefix("FROM "))
        if parent:
            self.images_by_name[query["t"]] = {
                **parent,
                "config": {**parent["config"], "Labels": {"text": text}},
            }
        return self.build_output

    def remove_image(self, name, **_):
        self.images_by_name.pop(name, None)

    def _has_chain(self, diff_ids):
        chains = (document["rootfs"]["diff_ids"] for document in self.images_by_name.values())
        return any(chain[: len(diff_ids)] == diff_ids for chain in chains)


def _id_of(document):
    text = json.dumps(document, sort_keys=True, separators=(",", ":"))
    return f"sha256:{hashlib.sha256(text.encode()).hexdigest()}"


def _diff_id(content):
    return f"sha256:{hashlib.sha256(gzip_ng.decompress(content)).hexdigest()}"


class RecordedSteps:
    """Takes the place of the containers. A step's layer has all that the step was given."""

    def __init__(self, monkeypatch):
        self.given = {}
        self.networks = []
        self.failure = ""
        monkeypatch.setattr("vllm_kiln.building.commands.capture", self._capture)

    def _capture(self, engine, launch, step, log):
        self.networks.append(launch.network)
        if self.failure:
            log.write(self.failure)
            return Captured([], "it ended with exit code 1")
        given = {"command": repr(launch.arguments).encode()}
        for target, folder in launch.mounts.items():
            for path in sorted(folder.rglob("*")):
                name = f"{target[1:]}/{path.relative_to(folder)}"
                given[name] = path.read_bytes() if path.is_file() else b""
                given[f"{name}.is-program"] = b"1" if path.stat().st_mode & 0o100 else b"0"
        self.given[step] = given
        return Captured([LayerStore(engine.site.cache).add(file_entries(given), step)], "")

    def file(self, ending):
        return next(
            data for given in self.given.values() for name, data in given.items() if name.endswith(ending)
        )
