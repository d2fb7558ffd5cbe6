"""What git ignores in a folder that a device names, with the real git."""

import json
import subprocess

import pytest

from vllm_kiln import Kiln, UsageError
from vllm_kiln.offline.sources import source_members

FILES = {".gitignore": "*.safetensors\n", "lora/config.json": "{}", "lora/weights/a.safetensors": "1"}
FOLDER = '[files]\n"/opt/lora" = "lora"\n'


def plan(images, text):
    folder = images.add("team", f'extends = "cpu"\n{text}', FILES)
    subprocess.run(["git", "init", "-q"], cwd=folder, check=True)
    return Kiln(images).plan("team")


def copied(found):
    (layer,) = (layer for layer in found.layers if layer.name == "files")
    return {entry["target"] for entry in json.loads(layer.files["files.json"]) if entry["source"]}


@pytest.mark.parametrize("text", [FOLDER, 'files."/opt/weights" = "lora/weights"'])
def test_ignored_weights_are_not_left_out_unasked(images, text):
    with pytest.raises(UsageError, match='git_ignored = "copy"'):
        plan(images, text)


@pytest.mark.parametrize(
    "text",
    ['git_ignored = "copy"\n' + FOLDER, FOLDER + '"/opt/lora/weights/" = "lora/weights/a.safetensors"'],
)
def test_one_line_puts_them_in_the_image(images, text):
    assert copied(plan(images, text)) == {"/opt/lora/config.json", "/opt/lora/weights/a.safetensors"}


def test_one_line_leaves_them_out(images):
    assert copied(plan(images, 'git_ignored = "skip"\n' + FOLDER)) == {"/opt/lora/config.json"}


def test_an_archive_of_the_inputs_has_what_was_copied(images, tmp_path):
    members, _ = source_members(plan(images, 'git_ignored = "copy"\n' + FOLDER).device, tmp_path / "scratch")
    assert "a.safetensors" in {path.name for path in members.values()}


def test_a_source_trees_link_to_an_ignored_file_is_refused(images):
    (images.add("team", "", FILES) / "lora/link").symlink_to("weights/a.safetensors")
    with pytest.raises(UsageError, match="git ignores what link links to"):
        plan(images, 'steps = [{ source = "lora" }]')
