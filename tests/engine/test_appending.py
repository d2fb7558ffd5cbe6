"""Small layers made in a container. These hold on any storage driver, though only one takes that way by itself."""

import json

import pytest

from support.devices import docker, run_python
from support.engine import FILE_TREE, READ_PATCH, build, kiln_images
from vllm_kiln.engine.appending import append_layer, compares_slowly, packed_changes
from vllm_kiln.engine.client import connect, find_image
from vllm_kiln.progress import Progress, StepLog

WRITES = """
import os, shutil, subprocess, sys, tempfile
os.chdir("/opt/conda/lib/python3.12")
shutil.rmtree("xmlrpc")
shutil.move("wsgiref", "moved")
os.mkdir("wsgiref")
open("wsgiref/only", "w").close()
os.remove("this.py")
os.chmod("abc.py", 0o755)
os.chown("ast.py", 7, 7)
os.symlink("/opt/kiln", "/home/link")
with tempfile.TemporaryDirectory(dir="/opt") as passing:
    os.mkdir(f"{passing}/new")
    open(f"{passing}/new/é x", "w").write("kept")
    os.rename(f"{passing}/new", "/home/link/new")
subprocess.run([sys.executable, "-B", "-c", "open('/home/link/child', 'a').write('too')"], check=True)
"""
REMOVAL = "--- a/vllm/timeouts.py\n+++ /dev/null\n@@ -1,3 +0,0 @@\n-CONNECT = 1\n-READ = 7\n-WRITE = 3\n"
ADDITION = "--- /dev/null\n+++ b/vllm/new/folder.py\n@@ -0,0 +1 @@\n+NEW = 1\n"


def differences(one, other):
    return set(one.splitlines()) ^ set(other.splitlines())


@pytest.mark.skipif("containerd" in docker("info", "--format={{.DriverStatus}}"), reason="never used there")
def test_an_appended_layer_holds_every_kind_of_change(first_build):
    client, tag = connect(), "vllm-kiln/test:appended"
    image = find_image(client, first_build[1]["id"])
    layer = packed_changes(client, image, {}, ["python", "-Bc", WRITES], StepLog("test", "layer", Progress()))
    assert append_layer(client, image, layer, "RUN writes", tag)
    as_root = ("run", "--rm", "--network=none", "--user=0", "--entrypoint=python")
    expected = docker(*as_root, image.id, "-Bc", WRITES + FILE_TREE)
    assert differences(docker(*as_root, tag, "-Bc", FILE_TREE), expected) == set()
    before, after = (
        [(e["CreatedBy"], e["Size"]) for e in client.api.history(name)] for name in (image.id, tag)
    )
    assert after[1:] == before


def test_the_default_way_gives_what_buildkit_gives(images):
    patches = {"1.patch": READ_PATCH.format(7), "2.patch": REMOVAL, "3.patch": ADDITION}
    images.add("appended", f'extends = "fixture"\nvllm.patches = {json.dumps(list(patches))}', patches)
    _, default = build(images, "appended", "--no-smoke")
    top = [entry for entry in connect().api.history(default["id"]) if entry["Size"]][:2]
    assert ["buildkit" in entry["Comment"] for entry in top] == [not compares_slowly(connect())] * 2
    tree, config = run_python(default["id"], FILE_TREE), connect().api.inspect_image(default["id"])["Config"]
    tags = {default["image"], *(name for name in kiln_images() if "layer:patches-" in name)}
    docker("rmi", *(tag for tag in tags if _is_of(tag, default["id"])))
    output, whole = build(images, "appended", "--no-smoke", "--engine=buildkit")
    assert "Build the patches layer" in output
    assert differences(tree, run_python(whole["id"], FILE_TREE)) == set()
    other = connect().api.inspect_image(whole["id"])["Config"]
    assert {**config, "Labels": set(config["Labels"])} == {**other, "Labels": set(other["Labels"])}
    assert not [name for name in kiln_images() if "appending" in name]


def _is_of(tag, image_id):
    own, whole = (connect().api.inspect_image(name)["RootFS"]["Layers"] for name in (tag, image_id))
    return whole[: len(own)] == own
