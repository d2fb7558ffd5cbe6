"""`serve.model`, fetched by the real client from a hub on loopback."""

import json
import os
import shutil
from pathlib import Path

import pytest

from support.fake_hub import SERVABLE, FakeHub
from support.site import this_site
from vllm_kiln.errors import BuildError
from vllm_kiln.locking.lock_file import ModelFile
from vllm_kiln.locking.locked_model import lock_model, model_folder, model_input
from vllm_kiln.planning.model_steps import LAYER_LIMIT, model_groups


@pytest.fixture
def hub(apart_from_this_machine, tmp_path):
    hub = FakeHub()
    for name in [name for name in os.environ if name.startswith("HF_")]:
        del os.environ[name]
    os.environ["HF_HOME"] = str(tmp_path / "hf")
    Path(os.environ["KILN_CONFIG"]).write_text(f'mirrors.huggingface = "{hub.address}"')
    yield hub
    hub.stop()


def test_a_model_is_locked_by_commit_and_hash_and_other_bytes_are_refused(hub, tmp_path):
    hub.files["1_Pooling/config.json"] = b"{}"
    locked = lock_model("org/model", this_site())
    assert locked.revision == "a" * 40
    assert {file.name for file in locked.files} == {*SERVABLE, "1_Pooling/config.json"}
    assert hub.address not in locked.model_dump_json()
    assert (model_folder("org/model", locked, this_site()) / "1_Pooling/config.json").is_file()
    assert hub.asked.count(f"/api/models/org/model/revision/{'a' * 40}") == 1
    shutil.rmtree(tmp_path / "hf")
    hub.files["tokenizer.json"] = json.dumps({"changed": True}).encode()
    with pytest.raises(BuildError, match=r"tokenizer\.json of the model org/model"):
        model_folder("org/model", locked, this_site())


def test_a_folder_is_known_by_its_contents_wherever_it_lies(images, apart_from_this_machine):
    files = {f"m/{name}": data for name, data in SERVABLE.items()}
    one = images.add("a", "", files) / "m"
    other = images.add("b", "", files) / "m"
    assert model_input(str(one), this_site()) == model_input(str(other), this_site())
    (other / "config.json").write_text('{"a": 1}')
    assert model_input(str(one), this_site()) != model_input(str(other), this_site())


@pytest.mark.parametrize(
    ("shards", "gigabytes", "layers"), [(1, 0.3, 1), (10, 2, 5), (4, 4.9, 4), (163, 4.3, 82)]
)
def test_layers_fit_a_registry_and_an_engine(shards, gigabytes, layers):
    sizes = [1000, *[int(gigabytes * 1e9)] * shards]
    files = [ModelFile(name=f"file-{number}", size=size, sha256="") for number, size in enumerate(sizes)]
    groups = model_groups(files)
    assert [file for group in groups for file in group] == files
    assert len(groups) == layers
    assert max(sum(file.size for file in group) for group in groups) < LAYER_LIMIT
