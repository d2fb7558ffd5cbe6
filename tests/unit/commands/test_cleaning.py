import json
import os
from pathlib import Path

import pytest
from docker.errors import ImageNotFound

from support.fake_engine import FakeApi
from support.mirror import tarball
from support.site import cache_folder
from vllm_kiln import Kiln
from vllm_kiln._util.cache import find_cache
from vllm_kiln.commands.workspace import Workspace
from vllm_kiln.errors import KilnError

OURS = {"io.vllm-kiln.layer": "x"}
NEEDED = "a" * 64
OLD = "b" * 64
# Each tag, with its layers and labels.
IMAGES = {
    "vllm-kiln/os:trixie-amd64": ("o", {}),
    "vllm-kiln/layer:base-000000000001": ("ob", OURS),
    "vllm-kiln/cpu:latest": ("obn", OURS | {"io.vllm-kiln.lock": "x"}),
    "vllm-kiln/layer:vllm-000000000002": ("obv", OURS),
    # What the builder made, before `latest` was sealed from it.
    "vllm-kiln/layer:unsealed-obn": ("oBN", OURS),
    "vllm-kiln/layer:base-000000000009": ("oB", OURS),
    "vllm-kiln/cpu:0.1-000000000003": ("obvp", OURS),
    "vllm-kiln/cpu:0.1-000000000004": ("obr", OURS),
    "vllm-kiln/cpu:0.1-000000000005": ("obt", OURS),
    "vllm-kiln/cpu:0.1-000000000006": ("obf", OURS),
    "vllm-kiln/loaded:x-000000000007": ("l", OURS),
    "vllm-kiln/theirs:1-000000000008": ("x", {}),
    "team/on-ours:1": ("obtu", OURS),
}


class Images(FakeApi):
    def __init__(self):
        self.removed = []
        self.create_host_config = lambda **_: {}

    def images(self, **_):
        return list(IMAGES)

    def inspect_image(self, name):
        if name not in IMAGES:
            raise ImageNotFound(name)
        layers, labels = IMAGES[name]
        found = {
            "Id": f"sha256:{layers}",
            "RepoTags": [name],
            "RootFS": {"Layers": list(layers)},
            "Config": {"Labels": labels},
        }
        return found | {"Os": "linux", "Architecture": "amd64", "Size": 1}

    def containers(self, **_):
        return [{"ImageID": "sha256:obr"}]

    def remove_image(self, name):
        self.removed.append(name)

    def get_archive(self, *_):
        return [tarball({"lock.json": json.dumps({"sha256": NEEDED})}, "")], {}

    def create_container(self, *_, **__):
        pass

    remove_container = create_container


@pytest.fixture
def engine(monkeypatch):
    for name in (
        f"downloads/{NEEDED}",
        f"downloads/{OLD}",
        "downloads/notes.txt",
        f"records/{OLD}",
        "logs/cpu",
    ):
        (cache_folder(name.split("/")[0]) / name.split("/")[1]).write_text("x")
    (cache_folder("builds") / "failed.json").write_text('{"evidence":{"device":"failed","id":"sha256:obf"}}')
    return Images().connected(monkeypatch)


def cached():
    return {
        str(it.relative_to(cache_folder())) for it in cache_folder().glob("*/*") if it.parent.name != "guards"
    }


def test_it_removes_only_what_we_made_and_no_last_build_needs(kiln, engine):
    before, planned = cached(), kiln("clean", "--dry-run").out
    assert engine.removed == []
    assert cached() == before
    assert kiln("clean").out == planned.replace("Would remove", "Removed")
    assert engine.removed == ["vllm-kiln/cpu:0.1-000000000003", "vllm-kiln/layer:vllm-000000000002"]
    assert before - cached() == {f"downloads/{OLD}"}
    assert "Kept vllm-kiln/cpu:0.1-000000000004, which a container uses" in planned


def test_it_does_not_run_beside_a_build(kiln, engine):
    with find_cache(os.environ).in_use():
        assert kiln("clean").code == 3
        assert engine.removed == []


def test_a_dry_run_works_beside_a_build(kiln, engine):
    with find_cache(os.environ).in_use():
        assert "Would remove" in kiln("clean", "--dry-run").out


@pytest.mark.parametrize(
    "command",
    [
        lambda kiln: kiln.smoke("vllm-kiln/cpu:latest"),
        lambda kiln: kiln.lock("cpu"),
        lambda kiln: kiln.publish("cpu", "localhost:1/team/vllm"),
        lambda kiln: kiln.diff("cpu", "cuda"),
    ],
    ids=["smoke", "lock", "publish", "diff"],
)
def test_it_does_not_run_beside_another_command(kiln, engine, command, monkeypatch):
    codes = []

    def clean_meanwhile(_):
        codes.append(kiln("clean").code)
        raise KilnError("That is far enough.")

    monkeypatch.setattr(Workspace, "site", property(clean_meanwhile))
    with pytest.raises(KilnError, match="far enough"):
        command(Kiln())
    assert codes == [3]


@pytest.mark.parametrize(
    "name",
    [
        "offline/plan.txt",
        "uv/notes.txt",
        "layouts/rack.svg",
        "loans/2026.csv",
        "leftovers/lunch",
        "scratch/draft",
        "guards/in-use",
        "vllm-kiln/uv/notes.txt",
        f"downloads/{OLD}",
        f"named/{OLD}/a.whl",
    ],
)
def test_a_users_file_stays_although_its_folder_has_one_of_our_names(kiln, monkeypatch, name):
    own = Path(os.environ["KILN_CACHE_DIR"], name)
    own.parent.mkdir(parents=True)
    own.write_text("mine")
    ours = cache_folder("offline")
    Images().connected(monkeypatch)
    assert kiln("clean").code == 0
    assert not ours.exists()
    assert own.read_text() == "mine"
