"""Shared files, and flags that merge one by one."""

import json
import shutil

import pytest

from support.devices import CHECKOUT
from vllm_kiln import Kiln, UsageError
from vllm_kiln.devices.catalog import Catalog
from vllm_kiln.offline.sources import source_members

EXAMPLE = CHECKOUT / "examples/one-service"
PATCH = "--- /dev/null\n+++ b/vllm/fix.py\n@@ -0,0 +1 @@\n+FIX = 1\n"


def share(images, files):
    for name, text in files.items():
        (images.path / name).parent.mkdir(parents=True, exist_ok=True)
        (images.path / name).write_text(text)


@pytest.mark.parametrize(("name", "parent"), [("cpu", "cpu"), ("cuda", "cuda"), ("ascend", "ascend910b")])
def test_the_example_renders_one_service_on_each_accelerator(kiln, tmp_path, name, parent):
    folder = shutil.copytree(EXAMPLE, tmp_path / "example")
    assert len((folder / f"chat-{name}/device.toml").read_text().splitlines()) == 2
    outcome = kiln("render", "--images", folder, "--device", f"chat-{name}", "--out", tmp_path)
    assert outcome.code == 0, outcome.err
    assert 'PATH="${PATH}:/opt/team/bin"' in (tmp_path / f"chat-{name}/Dockerfile").read_text()
    (document,) = (tmp_path / f"chat-{name}").rglob("device.json")
    assert str(tmp_path) not in document.read_text()
    spec = json.loads(document.read_text())["spec"]
    assert spec["serve"]["args"] == ["--chat-template", "/opt/team/chat.jinja", "--max-model-len", "2048"]
    assert spec["hardware"]["name"] == Catalog().load(parent).spec.hardware.name


def test_files_merge_after_the_parent_and_before_the_device(images):
    share(images, {"a.toml": 'env = { A = "a", B = "a", C = "a" }', "b.toml": 'env = { B = "b", C = "b" }'})
    images.add("parent", 'extends = "cpu"\nenv = { A = "parent", P = "parent" }')
    images.add("mine", 'extends = "parent"\ninclude = ["../a.toml", "../b.toml"]\nenv.C = "own"')
    assert images.load("mine").spec.env.items() >= {"A": "a", "B": "b", "C": "own", "P": "parent"}.items()


def test_each_files_paths_are_its_own(images):
    shared = {"one/a.toml": 'include = ["two/b.toml"]', "one/two/b.toml": 'vllm.patches = ["fix.patch"]'}
    share(images, {**shared, "one/two/fix.patch": PATCH})
    images.add("mine", 'extends = "cpu"\ninclude = ["../one/a.toml"]')
    assert images.load("mine").own_patches == {str(images.path / "one/two/fix.patch")}


def test_a_file_that_two_others_include_is_merged_once(images):
    both = 'include = ["common.toml"]'
    share(images, {"a.toml": f'{both}\nenv.X = "a"', "b.toml": both, "common.toml": 'env.X = "common"'})
    images.add("mine", 'extends = "cpu"\ninclude = ["../a.toml", "../b.toml"]')
    assert images.load("mine").spec.env["X"] == "a"


@pytest.mark.parametrize(
    ("files", "said"),
    [
        (
            {"a.toml": 'include = ["b.toml"]', "b.toml": 'include = ["a.toml"]'},
            r"loop: .*a.toml -> .*b.toml -> .*a.toml",
        ),
        ({"a.toml": 'include = ["a.toml"]'}, "form a loop"),
        ({"a.toml": 'include = ["mine/device.toml"]'}, "form a loop"),
        ({"a.toml": 'extends = "cuda"'}, "a.toml has `extends`"),
        ({}, "a.toml does not exist"),
        ({"a.toml": "serve.arg = []"}, "a.toml: serve.arg: unknown key. Did you mean 'args'"),
        ({"a.toml": 'env.HF_TOKEN = "hf_abcdefghijklmnop"'}, "a.toml: env.HF_TOKEN"),
        (
            {f"{'a' * n}.toml": f'include = ["{"a" * (n + 1)}.toml"]' for n in range(1, 40)},
            "more than 32 files",
        ),
    ],
)
def test_a_bad_include_is_explained(images, files, said):
    share(images, files)
    images.add("mine", 'extends = "cpu"\ninclude = ["../a.toml"]')
    with pytest.raises(UsageError, match=said):
        images.load("mine")


def test_show_names_the_file_of_each_value_and_flag(kiln, images):
    share(images, {"chat.toml": 'env.A = "${HOME}/a"\nserve.args = ["--seed", "1", "--max-num-seqs", "1"]'})
    images.add("mine", 'extends = "mlu370"\ninclude = ["../chat.toml"]\nserve.args = ["--seed", "1"]')
    lines = kiln("show", "--images", images, "--device=mine").out.splitlines()
    assert f'A = "/home/kiln/a"  # {images}/chat.toml' in lines
    assert f'  "--max-num-seqs", "1",  # {images}/chat.toml' in lines
    assert f'  "--seed", "1",  # {images}/mine/device.toml' in lines
    assert [line for line in lines if line.startswith('  "--dtype", "float16",') and "mlu370" in line]


def test_an_included_file_is_an_input_with_a_name_for_any_machine(images):
    share(images, {"chat.toml": 'env.A = "1"'})
    images.add("mine", 'extends = "cpu"\ninclude = ["../chat.toml"]')
    names = ["mine/device.toml", "mine/../chat.toml", "built-in/cpu/device.toml"]
    assert list(images.load("mine").file_hashes) == names


def test_an_archive_of_inputs_has_the_shared_files(tmp_path):
    members, folders = source_members(Catalog([EXAMPLE]).load("chat-cpu"), tmp_path)
    names = ("chat-cpu/device.toml", "chat.jinja", "chat.toml")
    assert set(members) == {f"source/one-service/{name}" for name in names}
    assert folders == ["source/one-service"]


@pytest.mark.parametrize(
    ("own", "expected"),
    [
        ('args = ["--seed", "1"]', "--dtype float16 -tp 2 --enforce-eager --seed 1"),
        ('args = ["--dtype=half"]', "-tp 2 --enforce-eager --dtype=half"),
        (
            'args = ["--tensor_parallel_size", "4"]',
            "--dtype float16 --enforce-eager --tensor_parallel_size 4",
        ),
        ('args = ["--no-enforce-eager"]', "--dtype float16 -tp 2 --no-enforce-eager"),
        ('remove_args = ["--tensor-parallel-size", "--dtype"]', "--enforce-eager"),
        ("args = []", ""),
    ],
)
def test_flags_merge_one_by_one(images, own, expected):
    images.add("parent", 'extends = "mlu370"\nserve.args = ["-tp", "2", "--enforce-eager"]')
    images.add("mine", f'extends = "parent"\nserve.{own}')
    assert images.load("mine").spec.serve.args == expected.split()


def test_disabling_a_feature_replaces_the_flag_that_enables_it(images):
    images.add("parent", 'extends = "cpu"\nserve.args = ["--enable-lora"]')
    images.add("mine", 'extends = "parent"\nserve.args = ["--disable-lora"]')
    assert images.load("mine").spec.serve.args == ["--disable-lora"]


def test_removing_a_flag_that_is_not_inherited_is_refused(images):
    images.add("mine", 'extends = "mlu370"\nserve.remove_args = ["--dtyp"]')
    with pytest.raises(UsageError, match=r"'--dtyp' is not inherited. Did you mean '--dtype'"):
        images.load("mine")


def test_a_newer_card_does_not_inherit_the_older_ones_dtype():
    assert "--dtype" not in Catalog().load("mlu590").spec.serve.args


@pytest.mark.parametrize(
    ("serve", "is_told"),
    [
        ('{ args = ["--seed", "1"] }', True),
        ('{ args = ["--seed", "1"], remove_args = [] }', False),
        ('{ args = ["--dtype", "half"] }', False),
    ],
)
def test_a_file_whose_list_once_replaced_the_parents_is_told_what_it_gains(images, serve, is_told):
    images.add("mine", f'extends = "mlu370"\nserve = {serve}')
    events = []
    Kiln(images, progress=events.append).plan("mine")
    assert any("it also has --dtype" in event.text for event in events) == is_told
