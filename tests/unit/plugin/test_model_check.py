import json
import os

import pytest

from vllm_kiln_plugin.model_check import model_fault
from vllm_kiln_plugin.serve_flags import split

HEADER = json.dumps({"w": {"dtype": "F32", "shape": [1], "data_offsets": [0, 4]}}).encode()
WEIGHTS = len(HEADER).to_bytes(8, "little") + HEADER + b"1234"
POINTER = b"version https://git-lfs.github.com/spec/v1\n"
DANGLING = "../../blobs/0a1b"
SOUND = {"config.json": b"{}", "model.safetensors": WEIGHTS, "tokenizer.json": b"{}"}
INDEX = json.dumps({"weight_map": {"w": "model.safetensors"}}).encode()


@pytest.fixture
def fault(tmp_path):
    def of(changes, flags="", model="", portable=True):
        for name, content in (SOUND | changes).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            if content == DANGLING:
                (tmp_path / name).symlink_to(content)
            elif content is not None:
                (tmp_path / name).write_bytes(content)
        return " ".join(model_fault(str(tmp_path / model), split(flags.split()), portable=portable) or ())

    return of


@pytest.mark.parametrize(
    ("changes", "model", "parts"),
    [
        ({}, "absent", ["absent does not exist", "-v "]),
        (dict.fromkeys(SOUND), "", ["is empty", "-v "]),
        ({"config.json": None, "snapshots/0a/config.json": b"{}"}, "", ["no config.json", "snapshots/0a"]),
        ({"config.json": DANGLING}, "", ["config.json is a symbolic link to ../../blobs", "cp -rL"]),
        ({"model.safetensors": DANGLING}, "", ["model.safetensors is a symbolic link"]),
        ({"model.safetensors": POINTER}, "", ["model.safetensors is a Git LFS pointer", "git lfs pull"]),
        ({"model.safetensors": None, "pytorch_model.bin": POINTER}, "", ["pytorch_model.bin is a Git LFS"]),
        ({"tokenizer.json": POINTER}, "", ["tokenizer.json is a Git LFS"]),
        ({"model.safetensors": WEIGHTS[:-1]}, "", ["cut short"]),
        ({}, "model.safetensors", ["a model is a folder"]),
        ({"weights": b"GGUF\3"}, "weights", ["GGUF", "safetensors"]),
        ({"model.safetensors": None, "q4.gguf": b"GGUF"}, "", ["GGUF"]),
    ],
)
def test_a_fault_is_named_with_its_path_and_remedy(fault, tmp_path, changes, model, parts):
    text = fault(changes, model=model)
    assert all(part in text for part in [str(tmp_path), *parts]), text


@pytest.mark.parametrize(
    ("changes", "flags"),
    [
        (
            {"README.md": DANGLING, "pytorch_model.bin": POINTER, "q4.gguf": POINTER, "._a.safetensors": b""},
            "",
        ),
        ({"extra.safetensors": POINTER, "model.safetensors.index.json": INDEX}, ""),
        ({"consolidated.safetensors": POINTER, "tokenizer.model": POINTER}, ""),
        ({"config.json": None, "params.json": b"{}"}, ""),
        ({"model.safetensors": POINTER}, "--load-f dummy"),
        ({"model.safetensors": POINTER}, "-dp 2 -dpl 0"),
        ({"tokenizer.json": POINTER}, "--tokenizer org/name"),
        ({"tokenizer.json": POINTER}, "--skip-tokenizer-init"),
        ({"config.json": None}, "--hf-config-path org/name"),
    ],
)
def test_files_that_vllm_does_not_need_are_no_fault(fault, changes, flags):
    assert fault(changes, flags) == ""


def test_gguf_is_refused_only_in_portable_mode(fault):
    assert fault({"m.gguf": b"GGUF"}, model="m.gguf", portable=False) == ""
    assert "GGUF" in model_fault("org/name:Q4_K_M", split([]), portable=True).problem


@pytest.mark.parametrize("name", ["org/name", "gpt2", "org/name-GGUF", "s3://bucket/model"])
def test_a_remote_model_is_left_to_vllm(name):
    assert model_fault(name, split([]), portable=True) is None


def test_a_closed_folder_names_the_user(fault, monkeypatch):
    def closed(path):  # The tests may run as root, to whom no mode closes anything.
        raise PermissionError(13, "Permission denied", path)

    monkeypatch.setattr(os, "listdir", closed)
    assert f"User {os.getuid()} may not read" in fault({})
