import json
import shutil

import pytest

from support.devices import CHECKOUT, docker, run_kiln
from support.installing import installed, run
from vllm_kiln._util.files import file_sha256


def contents(folder):
    return {path: file_sha256(path) for path in folder.rglob("*") if path.is_file() and path.suffix != ".pyc"}


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_installed_tool_makes_the_same_layers_and_writes_nothing_into_itself(origin, cpu_image, tmp_path):
    package = None
    if origin == "git":
        clone = tmp_path / "clone"
        shutil.copytree(CHECKOUT, clone, ignore=shutil.ignore_patterns(".git", ".venv*", ".*_cache"))
        for words in (
            ["init"],
            ["add", "."],
            ["-c", "user.name=test", "-c", "user.email=", "commit", "-m", "All"],
        ):
            run("git", *words, cwd=clone)
        package = f"git+{clone.as_uri()}"
    environment = installed(package, tmp_path).parents[1]
    before = contents(environment)
    words = ("--device=cpu", "--no-smoke", "--report=report.json")
    run_kiln(*words, command=[environment / "bin/vllm-kiln"], cwd=tmp_path)
    (image,) = json.loads((tmp_path / "report.json").read_text())["images"]
    # Only a checkout has a commit, so the labels differ.
    ours, installed_tools = docker(
        "inspect", "--format={{.RootFS.Layers}}", cpu_image, image["id"]
    ).splitlines()
    assert installed_tools == ours
    assert contents(environment) == before
