import os
from dataclasses import replace
from types import SimpleNamespace

import pytest

from support.fake_hub import NOT_NEEDED, SERVABLE, WEIGHTS, FakeHub
from support.site import this_site
from vllm_kiln.downloads.model_files import SMALL_FILES_LIMIT
from vllm_kiln.downloads.models import fetch_model, fetch_small_files, weight_bytes
from vllm_kiln.errors import KilnError, UnavailableError, UsageError
from vllm_kiln.offline import collecting
from vllm_kiln.offline.archive import Listing, unpack_archive, write_archive
from vllm_kiln.site.site import Site

HUBS = pytest.mark.parametrize("prefix", ["", "modelscope://"])


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    server = FakeHub()
    settings = {
        "KILN_CACHE_DIR": tmp_path / "cache",
        "HF_ENDPOINT": server.address,
        "HF_HUB_CACHE": tmp_path / "hf",
        "HF_HUB_OFFLINE": 0,
        "HF_HUB_DISABLE_TELEMETRY": 1,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": 1,
        "MODELSCOPE_ENDPOINT": server.address,
        "MODELSCOPE_CACHE": tmp_path / "modelscope",
        "MODELSCOPE_HOME": tmp_path / "modelscope-home",
        "MODELSCOPE_API_MAX_RETRIES": 1,
        "MODELSCOPE_REPO_TREE_PAGE_MAX_ATTEMPTS": 1,
        # Otherwise the client asks a cloud's metadata service which region it is in.
        "MODELSCOPE_DOWNLOAD_INTRA_CLOUD": "false",
        "no_proxy": "127.0.0.1",
        # A request to anything but the fake ends at a closed port here.
        "https_proxy": "http://127.0.0.1:9",
    }
    for name, value in settings.items():
        monkeypatch.setenv(name, str(value))
    yield server
    server.stop()


def fetch(name):
    return fetch_model(str(name), this_site())


@HUBS
def test_only_what_serving_needs_is_fetched(prefix):
    model = fetch(f"{prefix}org/model")
    assert model.name == f"{prefix}org/model"
    assert {name: (model.folder / name).read_bytes() for name in SERVABLE} == SERVABLE
    assert not any((model.folder / name).exists() for name in NOT_NEEDED)


@HUBS
def test_the_small_files_and_the_size_of_the_weights_need_no_weight_file(prefix, hub):
    model = fetch_small_files(f"{prefix}org/model", this_site())
    assert sorted(file.name for file in model.folder.iterdir()) == ["config.json", "tokenizer.json"]
    assert weight_bytes(f"{prefix}org/model", this_site()) == len(WEIGHTS)
    assert [path for path in hub.asked if path.endswith((".safetensors", ".bin"))] == []


def test_small_files_and_the_whole_model_are_not_taken_for_each_other(hub):
    name = f"org/model@{hub.commit}"
    fetch_small_files(name, this_site())
    assert (fetch(name).folder / "model.safetensors").exists()
    assert not (fetch_small_files(name, this_site()).folder / "model.safetensors").exists()


@HUBS
def test_small_files_past_the_limit_are_refused_before_any_download(prefix, hub, tmp_path):
    hub.files["notes.txt"] = bytes(SMALL_FILES_LIMIT)
    with pytest.raises(UsageError, match=r"limit is 200 MB\. The largest is notes\.txt"):
        fetch_small_files(f"{prefix}org/model", this_site())
    assert list(tmp_path.rglob("config.json")) == []


def test_an_archive_of_inputs_brings_a_listed_models_small_files(hub, images, tmp_path, monkeypatch):
    images.add("mine", 'extends = "cpu"\nsmoke = { model = "org/model", models = ["org/model@main"] }')
    monkeypatch.setattr(collecting, "known_answers", lambda: SimpleNamespace(are_of=lambda _: True))
    plan = SimpleNamespace(device=images.load("mine"), lock=None)
    collector = collecting.InputCollector(SimpleNamespace(site=this_site()), plan, tmp_path)
    collector.add_models("")
    listing = Listing(device="mine", platform="linux/amd64", models=collector.models)
    write_archive(listing, collector.files, tmp_path / "in.tar", this_site())

    monkeypatch.setenv("KILN_CACHE_DIR", str(tmp_path / "other-cache"))
    there = this_site()
    there = replace(there, settings=replace(there.settings, offline_archive="in.tar"))
    listing = unpack_archive(tmp_path / "in.tar", tmp_path / "there", there)
    collecting.install_inputs(listing, tmp_path / "there", SimpleNamespace(site=there))
    model = fetch_small_files("org/model@main", there)
    assert model.folder.is_relative_to(tmp_path / "there")
    assert sorted(file.name for file in model.folder.iterdir()) == ["config.json", "tokenizer.json"]
    assert model.revision == hub.commit


def test_a_mirror_serves_the_whole_download_though_it_offers_xet(hub, monkeypatch, request):
    storage = FakeHub()
    request.addfinalizer(storage.stop)
    hub.xet_storage = storage.address
    monkeypatch.setenv("HF_XET_CACHE", f"{os.environ['HF_HUB_CACHE']}-xet")
    monkeypatch.setenv("HF_HUB_DISABLE_XET", "0")
    with pytest.raises(KilnError):
        fetch("org/model")
    assert storage.asked, "The client no longer follows the offer, so the rest would prove nothing."
    storage.asked.clear()
    monkeypatch.delenv("HF_HUB_DISABLE_XET")
    assert (fetch("org/model").folder / "model.safetensors").read_bytes() == WEIGHTS
    assert storage.asked == []


@HUBS
def test_a_pinned_model_needs_no_client_the_second_time(prefix, hub, monkeypatch):
    first = fetch(f"{prefix}org/model@{hub.commit}")
    monkeypatch.delattr(Site, "call_in_child")
    assert fetch(f"{prefix}org/model@{hub.commit}") == first
    assert first.revision == hub.commit


def test_a_pinned_model_that_lost_a_file_is_fetched_again(hub):
    weights = fetch(f"org/model@{hub.commit}").folder / "model.safetensors"
    weights.unlink()
    fetch(f"org/model@{hub.commit}")
    assert weights.read_bytes() == WEIGHTS


@HUBS
@pytest.mark.parametrize("name", ["model.safetensors", "tokenizer.json"])
@pytest.mark.parametrize("damage", [lambda data: data[:-1], lambda data: data[:-1] + b"X"])
def test_a_damaged_file_is_fetched_again_and_never_served(prefix, hub, name, damage):
    pinned = f"{prefix}org/model@{hub.commit}"
    file = fetch(pinned).folder / name
    file.write_bytes(damage(SERVABLE[name]))
    fetch(pinned)
    assert file.read_bytes() == SERVABLE[name]
    file.write_bytes(damage(SERVABLE[name]))
    hub.stop()
    with pytest.raises(UnavailableError):
        fetch(pinned)


@pytest.mark.parametrize("tags_are_hashes", [True, False])
def test_only_a_damaged_copy_is_fetched_again_whatever_a_mirror_tags_files_with(hub, tags_are_hashes):
    hub.tags_are_hashes = tags_are_hashes
    weights = fetch("org/model").folder / "model.safetensors"
    written = weights.stat().st_mtime_ns
    fetch("org/model")
    assert weights.stat().st_mtime_ns == written
    weights.write_bytes(WEIGHTS[:-1] + b"X")
    fetch("org/model")
    assert weights.read_bytes() == WEIGHTS


@HUBS
def test_an_unpinned_model_follows_the_hub_and_survives_its_absence(prefix, hub):
    first = fetch(f"{prefix}org/model")
    hub.commit = "b" * 40
    hub.files["config.json"] = b'{"new": 1}'
    second = fetch(f"{prefix}org/model")
    assert second.revision != first.revision
    hub.stop()
    assert fetch(f"{prefix}org/model") == second


def test_a_hugging_face_cache_filled_by_others_serves_offline(hub, monkeypatch, tmp_path):
    first = fetch("org/model")
    hub.stop()
    monkeypatch.setenv("KILN_CACHE_DIR", str(tmp_path / "another"))
    assert fetch(f"org/model@{hub.commit}") == first
    with pytest.raises(UnavailableError, match=r"(?s)could not be fetched.*HF_ENDPOINT"):
        fetch("org/other")


@pytest.mark.parametrize(
    ("name", "kind", "message"),
    [
        ("org/absent", UsageError, "no such model"),
        ("org/model@v9", UsageError, "no revision 'v9'"),
        ("org/gated", UnavailableError, "HF_TOKEN"),
        ("modelscope://org/absent", UsageError, "ModelScope has no model"),
        ("modelscope://org/gated", UnavailableError, "MODELSCOPE_API_TOKEN"),
        ("./absent", UsageError, "neither an existing folder"),
        ("org/model@", UsageError, "neither an existing folder"),
        ("org/a--b", UsageError, "not a model's name"),
        (__file__, UsageError, "is a file"),
    ],
)
def test_a_model_that_cannot_be_had_is_explained(name, kind, message):
    with pytest.raises(kind, match=message):
        fetch(name)


def test_one_refused_file_on_modelscope_is_no_fault_of_the_network(hub):
    hub.refused_file = "model.safetensors"
    with pytest.raises(UnavailableError, match="MODELSCOPE_API_TOKEN"):
        fetch("modelscope://org/model")


@HUBS
def test_a_repository_without_weights_is_refused(prefix, hub):
    del hub.files["model.safetensors"], hub.files["pytorch_model.bin"]
    with pytest.raises(UsageError, match="no weights"):
        fetch(f"{prefix}org/model")
