"""A commit's wheel, and a tree on a compiled wheel, in real builds of a stub."""

import json
import os
from pathlib import Path

import pytest

from support.commit_index import CommitIndex, compiled_tree, compiled_wheel, write_files
from support.devices import run_kiln, run_python
from support.engine import build
from support.mirror import wheel

TREE = compiled_tree(["kiln-fixture-web"])
SHOW = """
import importlib.metadata, importlib.util, vllm.timeouts
print(importlib.metadata.version("vllm"), vllm.timeouts.READ)
print(*sorted(str(file) for file in importlib.metadata.files("vllm") if file.suffix in (".py", ".so")))
print(importlib.util.find_spec("vllm.unused"))
"""


@pytest.fixture
def upstream(tmp_path):
    """The commit of a nightly, and the variables that name its index."""
    with CommitIndex(tmp_path / "index") as index:
        commit = index.commit(TREE)
        index.publish(commit, compiled_wheel(f"0.33.0rc1.dev5+g{commit[:9]}", TREE, ["kiln-fixture-web"]))
        usual = Path(os.environ["KILN_CONFIG"])
        settings = usual.with_name("with-commits.toml")
        settings.write_text(usual.read_text() + index.settings("mirrors."))
        yield commit, {"KILN_CONFIG": str(settings)}


def test_a_tree_goes_on_top_of_its_commits_wheel(images, mirror, upstream):
    commit, variables = upstream
    mirror.publish(wheel("kiln-fixture-new", "1.0"))
    images.add("compiled", 'extends = "fixture"\nvllm.source = "wheel"')
    text = f'extends = "compiled"\nvllm = {{ commit = "{commit[:7]}", source = {{ path = "tree" }} }}'
    tree = images.add("forked", text) / "tree"
    write_files(tree, TREE)
    changes = {"vllm/timeouts.py": "READ = 7\n", "vllm/added/__init__.py": "", "vllm/unused.py": None}
    write_files(tree, changes | {"requirements/common.txt": "kiln-fixture-new\n"})

    _, image = build(images, "forked", "--no-smoke", env=variables)
    assert image["vllm_commit"] == commit
    assert image["image"].startswith(f"vllm-kiln/forked:0.33.0rc1.dev5-g{commit[:9]}.tree-")
    version, files, unused = run_python(image["id"], SHOW).splitlines()
    assert version == f"0.33.0rc1.dev5+g{commit[:9]} 7"
    assert {"vllm/_C.abi3.so", "vllm/third_party/gemm/__init__.py", "vllm/added/__init__.py"} <= set(
        files.split()
    )
    assert unused == "None"

    write_files(tree, {"csrc/attention.cu": "// ours\n"})
    output, _ = build(images, "forked", "--no-smoke", expect=2, env=variables)
    assert "differs: csrc/attention.cu." in output


@pytest.mark.large
def test_upgrade_goes_to_the_nightly_and_back(images, upstream):
    commit, variables = upstream
    before = 'extends = "fixture"\n\n[vllm]\nversion = "0.32.0"  # Ours.\n'
    file = images.add("nightly", "", {"device.toml": before}) / "device.toml"
    upgrade = ("upgrade", "--images", images, "--device=nightly", "--no-smoke", "--json")

    output = run_kiln(*upgrade, "--vllm=nightly", env=variables)
    evidence = json.loads(output[output.index("{\n") :])["evidence"]
    assert file.read_text() == before.replace('version = "0.32.0"', f'commit = "{commit}"')
    assert evidence["vllm_commit"] == commit
    assert run_python(evidence["id"], SHOW).splitlines()[0] == "0.33.0rc1.dev5+stub 2"

    run_kiln(*upgrade, "--vllm=0.32.0", env=variables)
    assert file.read_text() == before
