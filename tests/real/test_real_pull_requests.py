"""`patches add` on `cpu`, with diffs that git makes between two real releases of vLLM."""

import pytest

from support.devices import docker, run_kiln, run_python
from support.engine import build
from support.git_host import GitHost, Repository
from support.site import this_site
from vllm_kiln._util.files import file_sha256
from vllm_kiln.patching.releases import Releases

OLD = "0.35.0"
NEW = "0.36.0"
HASH_OF = """
import hashlib, importlib.util, pathlib
site_packages = pathlib.Path(importlib.util.find_spec("vllm").origin).parents[1]
print(hashlib.sha256((site_packages / {path!r}).read_bytes()).hexdigest())
"""


@pytest.mark.large
def test_a_change_and_a_reversed_one_are_in_the_image(images, tmp_path):
    releases = Releases(this_site())
    old = releases.published("vllm", OLD).folder.parent
    new = releases.published("vllm", NEW).folder.parent
    images.add("pulled-cpu", f'extends = "cpu"\n\n[vllm]\nversion = "{NEW}"\n')
    # Each of the two turns one file into the old release's.
    changes = [("vllm/sampling_params.py", new, old, []), ("vllm/outputs.py", old, new, ["--reverse"])]
    with GitHost() as host:
        for number, (path, before, after, flags) in enumerate(changes):
            repository = Repository(tmp_path / f"repository-{number}", {path: (before / path).read_text()})
            edits = {path: (after / path).read_text(), "tests/test_it.py": "pass\n"}
            host.replies[f"/org/vllm/pull/{number}.diff"] = repository.commit(edits)
            url = f"{host.url}/org/vllm/pull/{number}/files"
            run_kiln("patches", "add", url, "--images", images, "--device=pulled-cpu", *flags)

    _, image = build(images, "pulled-cpu", "--no-smoke")
    try:
        for path, *_ in changes:
            assert run_python(image["id"], HASH_OF.format(path=path)) == file_sha256(old / path)
    finally:
        docker("rmi", image["image"], "vllm-kiln/pulled-cpu:latest", check=False)
