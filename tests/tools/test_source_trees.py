"""What is taken from a tree, with the real git."""

import subprocess

import pytest

from support.mirror import vllm_release, vllm_tree
from support.site import this_site
from vllm_kiln._util.source_trees import list_tree
from vllm_kiln.devices.schema import VllmTree
from vllm_kiln.errors import UnavailableError
from vllm_kiln.locking.vllm_source import fetch_tree


def git(folder, *words):
    subprocess.run(["git", "-c", "user.name=t", "-c", "user.email=t@t", *words], cwd=folder, check=True)


def filled(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return root


def test_a_damaged_copy_of_vllm_is_fetched_again(site_mirror, tmp_path):
    release = vllm_release("0.32.0")
    site_mirror.publish(release)
    origin = filled(tmp_path / "origin", vllm_tree())
    for words in (["init", "-q"], ["add", "."], ["commit", "-qm", "first"]):
        git(origin, *words)
    archive = VllmTree(url=f"https://{site_mirror.host}/files/{release[0]}")
    for tree, inside in ((archive, ""), (VllmTree(git=str(origin)), "setup.py")):
        path, pin = fetch_tree(tree, "", this_site())
        sound = (path / inside).read_bytes()
        (path / inside).write_bytes(sound[:-1])
        assert fetch_tree(tree, pin, this_site()) == (path, pin)
        assert (path / inside).read_bytes() == sound


def test_what_git_ignores_stays_out_wherever_the_repository_starts(tmp_path):
    names = ("a.py", ".env", "out/b", "forced.log", "new/c.py", "new/.env", "inner/d.py", "inner/key")
    tree = filled(tmp_path / "repo/apps/tree", dict.fromkeys(names, ""))
    filled(tmp_path / "repo", {".gitignore": ".env\nout/\n*.log\n", "lib/e.py": "", "lib/.env": ""})
    filled(tree, {"inner/.gitignore": "key\n.gitignore\n"})
    git(tmp_path / "repo", "init", "-q")
    git(tree / "inner", "init", "-q")
    git(tree, "add", "--force", "forced.log")
    (tree / "lib").symlink_to("../../lib")
    (tree / "settings").symlink_to(".env")
    (tmp_path / "link").symlink_to(tree)
    for root in (tree, tmp_path / "link"):
        assert list(list_tree(root).files) == ["a.py", "forced.log", "inner/d.py", "lib/e.py", "new/c.py"]


def test_a_tree_that_is_itself_ignored_is_still_built(tmp_path):
    filled(tmp_path, {".gitignore": "vendor/\n", "vendor/tree/a.py": ""})
    git(tmp_path, "init", "-q")
    assert list(list_tree(tmp_path / "vendor/tree").files) == ["a.py"]


def test_a_repository_that_git_cannot_read_is_not_taken_whole(tmp_path):
    filled(tmp_path, {".git": "gitdir: /gone", "tree/.env": ""})
    with pytest.raises(UnavailableError, match="git failed"):
        list_tree(tmp_path / "tree")


def test_a_fetched_tree_cannot_link_to_this_machines_files(tmp_path):
    filled(tmp_path, {"private": "", "tree/a.py": ""})
    (tmp_path / "tree/b.py").symlink_to("a.py")
    (tmp_path / "tree/c.py").symlink_to("../private")
    assert list(list_tree(tmp_path / "tree", fetched=True).files) == ["a.py", "b.py"]
