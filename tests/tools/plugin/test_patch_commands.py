"""The plugin's commands print what the tool gets by calling their functions."""

import json
import subprocess
import sys

import pytest

from vllm_kiln._util.paths import PLUGIN
from vllm_kiln._util.plugin import call_plugin, describe_patches
from vllm_kiln.errors import KilnError

DIFF = PLUGIN / "patches/cpu-slot-mapping.patch"
HOOK = PLUGIN / "vllm_kiln_plugin/vendors/torch_pickler.py"


def run(module, *words):
    command = [sys.executable, "-m", f"vllm_kiln_plugin.{module}", *words]
    return subprocess.run(command, cwd=PLUGIN, capture_output=True, text=True)


def test_descriptions_are_the_same():
    words = ["describe", str(DIFF), str(HOOK)]
    assert json.loads(run("patch_report", *words).stdout) == {
        "format": 1,
        **call_plugin("patch_report", words),
    }
    assert json.loads(run("source_patches", "describe", DIFF).stdout)["patches"] == describe_patches([DIFF])


@pytest.mark.parametrize(
    ("words", "code"), [("describe {0}/absent.py", 2), ("try {0}/fix.patch {0}/vllm 1.0", 4)]
)
def test_errors_are_the_same(tmp_path, words, code):
    (tmp_path / "fix.patch").write_text("--- a/vllm/a.py\n+++ b/vllm/a.py\n@@ -1 +1 @@\n-a\n+b\n")
    words = [word.format(tmp_path) for word in words.split()]
    with pytest.raises(KilnError) as raised:
        call_plugin("patch_report", words)
    done = run("patch_report", *words)
    assert (done.returncode, raised.value.exit_code, done.stderr) == (code, code, f"{raised.value}\n")
