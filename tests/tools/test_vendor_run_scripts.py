"""An export's run.sh for a built-in device, with the host's paths moved into a fake tree."""

import json
import os
import subprocess

import pytest

from support.fake_host import FakeHost
from vllm_kiln.building.manifest import Manifest
from vllm_kiln.devices.catalog import Catalog
from vllm_kiln.planning.document import device_document
from vllm_kiln.publishing.archive import run_script


@pytest.mark.parametrize("folder", ["bin", "sbin"])
def test_npu_smi_is_found_on_the_customers_host(tmp_path, folder):
    host = FakeHost(tmp_path / "host")
    host.install("ascend910b", "19e5:d802")
    program = host.add(f"/usr/local/{folder}/npu-smi")
    document = device_document(Catalog().load("ascend910b"))
    hardware = document["spec"]["hardware"]
    for key in ("card_nodes", "nodes", "mounts"):
        hardware[key] = [path.replace("/", f"{host.root}/", 1) for path in hardware[key]]
    docker = host.add("/bin/docker", '#!/bin/sh\nprintf "%s\\n" "$@"\n', 0o755)
    script = run_script("vllm-kiln/x:1", Manifest.model_validate_json(json.dumps(document)))
    variables = {"PATH": f"{docker.parent}:{os.environ['PATH']}"}
    words = subprocess.check_output(["sh", "-c", script, "run.sh", "a/b"], env=variables, text=True).split()
    assert [word for word in words if "npu-smi" in word] == [f"{program}:{program}:ro"]
