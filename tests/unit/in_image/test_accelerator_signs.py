"""The probe that tells an image for an accelerator from one for the CPU."""

import json
import subprocess
import sys

import pytest

from vllm_kiln._util.paths import in_image_script


def package(name, version, entry_points=""):
    folder = f"{name.replace('-', '_')}-{version}.dist-info"
    metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
    return {f"{folder}/METADATA": metadata, f"{folder}/entry_points.txt": entry_points}


def torch(version_file):
    return {"torch/__init__.py": "raise SystemExit('imported')", "torch/version.py": version_file}


def signs(folder, files, variables):
    for name, text in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)
    command = [sys.executable, "-S", "-c", in_image_script("probe_accelerator")]
    found = json.loads(subprocess.check_output(command, cwd=folder, env=variables))
    return [sign for sign in found if not sign.startswith("it has /")]  # This machine may have a toolkit.


@pytest.mark.parametrize(
    ("files", "variables", "sign"),
    [
        (torch("cuda: Optional[str] = '12.8'\n"), {}, "its torch was built with cuda 12.8"),
        (torch("cuda = None\nhip = '7.0'\n"), {}, "its torch was built with hip 7.0"),
        (package("vllm", "0.36.0+cu130"), {}, "it has vllm 0.36.0+cu130"),
        (package("nvidia-cublas-cu12", "12.8"), {}, "it has nvidia-cublas-cu12 12.8"),
        (package("acme", "1", "[vllm.platform_plugins]\nnpu = a:b"), {}, "acme adds the platform npu"),
        ({}, {"NVIDIA_VISIBLE_DEVICES": "all"}, "it sets NVIDIA_VISIBLE_DEVICES"),
    ],
)
def test_each_kind_of_sign_is_seen(tmp_path, files, variables, sign):
    assert signs(tmp_path, files, variables) == [sign]


def test_a_portable_image_has_none(tmp_path):
    files = {
        **torch("cuda: Optional[str] = None\ngit_version = 'Unknown'\nhip: Optional[str] = None\n"),
        **package("vllm", "0.36.0+cpu"),
        **package("nvidia-ml-py", "13.0"),
        **package(
            "vllm-kiln-plugin", "0.1", "[vllm.platform_plugins]\nkiln = vllm_kiln_plugin.portable:platform"
        ),
    }
    assert signs(tmp_path, files, {"NVIDIA_VISIBLE_DEVICES": "void"}) == []
