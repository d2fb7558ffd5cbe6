"""A commit and a git branch on `cuda`, with the real wheel and source of its release on a stand-in for vLLM's hosts."""

import os
import shutil
import tarfile

import pytest

from support.commit_index import CommitIndex
from support.devices import CHECKOUT, run_python
from support.engine import build
from support.site import this_site
from vllm_kiln.downloads.packages import Packages
from vllm_kiln.locking.lock_file import read_lock
from vllm_kiln.locking.python_files import lock_offer, release_files, source_release
from vllm_kiln.site.settings import kiln_toml_in_use

pytestmark = pytest.mark.large
CUDA = read_lock(CHECKOUT / "images/cuda/linux-amd64.lock")
VERSION = CUDA.vllm.version
CONTENTS = """
import importlib.metadata, importlib.util, pathlib
package = pathlib.Path(importlib.util.find_spec("vllm").origin).parent
print(*sorted(path.name for path in package.glob("**/*.so")), sep="\\n")
print("flashinfer", importlib.metadata.version("flashinfer-python"))
print((package / "version.py").read_text().splitlines()[-1])
"""


@pytest.fixture(scope="module")
def upstream(tmp_path_factory):
    """The stand-in, the commit that has the release's source and wheel, and the variables that name the stand-in."""
    folder = tmp_path_factory.mktemp("upstream")
    packages = Packages(this_site())
    archive = lock_offer("vllm", VERSION, source_release(release_files("vllm", VERSION, packages)), packages)
    packages.fetch([archive, CUDA.vllm])
    with tarfile.open(packages.path(archive.sha256)) as source:
        source.extractall(folder, filter="data")
    with CommitIndex(folder / "index") as index:
        for entry in (folder / f"vllm-{VERSION}").iterdir():
            shutil.move(entry, index.clone)
        (index.clone / "vllm/_version.py").unlink()  # A build writes it, so the repository has none.
        commit = index.commit({})
        index.publish(commit, (CUDA.vllm.file, packages.path(CUDA.vllm.sha256)))
        if kiln_toml_in_use(os.environ, CHECKOUT):
            pytest.skip("The stand-in's settings would replace this machine's kiln.toml.")
        (folder / "kiln.toml").write_text(index.settings("mirrors."))
        yield index, commit, {"KILN_CONFIG": str(folder / "kiln.toml")}


def check_kernels_and_flashinfer(lines):
    assert "_C_stable_libtorch.abi3.so" in lines
    assert "_vllm_fa3_C.abi3.so" in lines
    assert f"flashinfer {CUDA.versions()['flashinfer-python']}" in lines


def test_a_commit_has_vllms_kernels_and_packages(images, upstream):
    _, commit, variables = upstream
    images.add("at-commit", f'extends = "cuda"\nvllm.commit = "{commit[:7]}"')
    _, image = build(images, "at-commit", "--no-smoke", "--no-locked", env=variables)
    assert image["vllm_commit"] == commit
    assert image["image"].startswith(f"vllm-kiln/at-commit:{VERSION}-g{commit[:9]}-")
    check_kernels_and_flashinfer(run_python(image["id"], CONTENTS).splitlines())


def test_a_branch_has_its_change_on_the_releases_kernels_and_serves(images, upstream):
    index, _, variables = upstream
    changed = (index.clone / "vllm/version.py").read_text() + "OUR_FIX = True\n"
    fix = index.commit({"vllm/version.py": changed}, "fix")
    images.add("on-branch", f'extends = "cuda"\nvllm.source = {{ git = "{index.repository}", ref = "fix" }}')
    _, image = build(images, "on-branch", "--no-locked", "--timeout=1200", env=variables)
    assert image["evidence"] == "cpu"
    assert image["vllm_commit"] == fix
    lines = run_python(image["id"], CONTENTS).splitlines()
    check_kernels_and_flashinfer(lines)
    assert lines[-1] == "OUR_FIX = True"
