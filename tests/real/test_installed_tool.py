import shutil
import subprocess
import sys

import pytest
from uv import find_uv_bin

from support.devices import CHECKOUT, run_kiln
from vllm_kiln._util.files import file_sha256


def run(*command, **options):
    result = subprocess.run([str(word) for word in command], capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout


def uv(*words):
    run(find_uv_bin(), "--system-certs", *words)


def contents(folder):
    return {path: file_sha256(path) for path in folder.rglob("*") if path.is_file() and path.suffix != ".pyc"}


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_installed_tool_makes_the_same_image_and_writes_nothing_into_itself(origin, cpu_image, tmp_path):
    if origin == "wheel":
        uv("build", "--wheel", "--out-dir", tmp_path, CHECKOUT)
        (package,) = tmp_path.glob("*.whl")
    else:
        clone = tmp_path / "clone"
        shutil.copytree(CHECKOUT, clone, ignore=shutil.ignore_patterns(".git", ".venv*", ".*_cache"))
        for words in (
            ["init"],
            ["add", "."],
            ["-c", "user.name=test", "-c", "user.email=", "commit", "-m", "All"],
        ):
            run("git", *words, cwd=clone)
        package = f"git+{clone.as_uri()}"
    environment = tmp_path / "environment"
    uv("venv", "--python", sys.executable, environment)
    uv("pip", "install", "--python", environment, "--constraints", CHECKOUT / "requirements.txt", package)
    before = contents(environment)
    assert cpu_image in run_kiln("--device", "cpu", command=[environment / "bin/vllm-kiln"], cwd=tmp_path)
    assert contents(environment) == before
