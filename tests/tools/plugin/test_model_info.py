"""The build's script stores the information about models, and a later Python uses it or doubts it."""

import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

from support.small_registry import FILES, MODELS, write_files
from vllm_kiln._util import paths
from vllm_kiln._util.platforms import parse_platform
from vllm_kiln.devices.catalog import Catalog
from vllm_kiln.planning.context import write_folder
from vllm_kiln.planning.inputs import read_inputs
from vllm_kiln.planning.model_info_step import model_info_steps
from vllm_kiln_plugin.runtime import index

FILL = """
import pathlib, sys
sys.path.insert(0, sys.argv[1])
import fill_model_info
fill_model_info.has_network = lambda: {}
fill_model_info.main(pathlib.Path(sys.argv[2]))
"""
ASK = """
import vllm_kiln_plugin.startup
import vllm.plugins
from vllm.model_executor.models.registry import ModelRegistry
vllm.plugins.load_general_plugins()
print(ModelRegistry.models["child"].inspect_model_cls().supports_pp)
"""
STORED = ["True"]
INSPECTED_AS_TRUE = ["inspected", "True"]
INSPECTED_AS_FALSE = ["inspected", "False"]
TURN_OFF = "from vllm.model_executor.models.parent import Parent; Parent.supports_pp = False"


def plugin(body):
    return {
        "vendor.py": f"import os\ndef register():\n    {body}\n",
        "vendor-1.dist-info/METADATA": "Name: vendor\nVersion: 1\n",
        "vendor-1.dist-info/entry_points.txt": "[vllm.general_plugins]\nvendor = vendor:register\n",
    }


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    (step,) = model_info_steps(read_inputs(Catalog().load("cuda"), parse_platform("amd64")))
    write_folder(step.files, folder)
    return folder


@dataclass
class Image:
    inputs: Path
    site: Path
    home: Path

    def python(self, *arguments, **variables):
        environment = {
            "PYTHONPATH": os.pathsep.join([str(self.site), str(paths.PLUGIN)]),
            "KILN_HOME": str(self.home),
            "VLLM_CACHE_ROOT": str(self.site.with_name("cache")),
        }
        command = [sys.executable, "-B", *map(str, arguments)]
        result = subprocess.run(command, env=environment | variables, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        return result

    def fill(self, files=None, *, has_network=False):
        write_files(self.site, FILES | (files or {}))
        return self.python("-c", FILL.format(has_network), self.inputs, self.home / "modelinfos").stdout

    def stored(self):
        return {file.stem: file.read_bytes() for file in self.home.glob("modelinfos/*")}

    def ask(self, **variables):
        return self.python("-c", ASK, **variables).stdout.split()

    def patch(self, file, line):
        old = FILES[file].splitlines()
        body = "".join(f" {text}\n" for text in old)
        diff = f"--- a/{file}\n+++ b/{file}\n@@ -1,{len(old)} +1,{len(old) + 1} @@\n{body}+{line}\n"
        patches = [{"id": "fix", "files": ["fix.patch"], "inherited": False}]
        plan = {"format": 1, "versions": {"vllm": "0.32.0"}, "patches": patches}
        write_files(self.site.with_name("patches"), {"fix.patch": diff, "plan.json": json.dumps(plan)})
        self.python(
            "-m", "vllm_kiln_plugin.source_patches", "apply", self.site.with_name("patches") / "plan.json"
        )


@pytest.fixture
def image(inputs, tmp_path):
    return Image(inputs, tmp_path / "site", tmp_path / "records")


def test_a_start_inspects_nothing(image):
    image.fill()
    assert image.ask() == STORED


def test_a_worker_that_has_imported_the_model_inspects_nothing_either(image):
    image.fill()
    image.ask()
    worker = image.python("-c", ASK.replace("print(", "import vllm.model_executor.models.child; print("))
    assert worker.stdout.split() == STORED


def test_a_second_build_stores_the_same_bytes(image):
    image.fill()
    first = image.stored()
    image.fill()
    assert list(first) != []
    assert image.stored() == first


@pytest.mark.parametrize(
    ("file", "text"),
    [
        (f"{MODELS}/child.py", "class Child:\n    pass\n"),
        (f"{MODELS}/parent.py", "class Parent:\n    pass\n"),
        ("vllm/helpers.py", "def attribute(model, name):\n    return False\n"),
    ],
)
def test_a_file_that_changed_since_the_build_is_noticed(image, file, text):
    image.fill()
    write_files(image.site, {file: text})
    assert image.ask() == INSPECTED_AS_FALSE


@pytest.mark.parametrize(("line", "answer"), [("STEPS = 2", STORED), (TURN_OFF, INSPECTED_AS_TRUE)])
def test_a_source_patch_counts_if_it_names_the_models(image, line, answer):
    image.fill()
    image.patch("vllm/worker.py", line)
    assert image.ask() == answer


@pytest.mark.parametrize(
    ("module", "text", "answer"),
    [
        ("vllm.worker", "", STORED),
        ("vllm.helpers", "", INSPECTED_AS_TRUE),
        ("vllm.worker", TURN_OFF, INSPECTED_AS_TRUE),
    ],
)
def test_a_runtime_patch_counts_if_it_reaches_the_models(image, module, text, answer):
    image.fill()
    listed = index.text([index.Entry("fix", False, False, ["all"], [module], "")], {})
    write_files(image.home / index.FOLDER, {"index": listed, "fix.py": text})
    # The patch is only listed, so the patch engine must not load it.
    script = f"from vllm_kiln_plugin.runtime import registry; registry.arm_installed = lambda: None{ASK}"
    assert image.python("-c", script).stdout.split() == answer


def test_a_plugin_that_leaves_the_model_alone_keeps_the_start_warm(image):
    image.fill(plugin("pass"))
    assert image.ask() == STORED


def test_a_plugin_that_came_after_the_build_is_noticed_and_named_as_the_cause(image):
    image.fill()
    write_files(image.site, plugin("pass"))
    result = image.python("-c", ASK)
    assert result.stdout.split() == INSPECTED_AS_TRUE
    assert "vLLM inspects Child, because the platform or the plugins" in result.stderr


def test_a_plugin_may_change_a_model_only_beside_its_accelerator(image):
    image.fill(plugin(f"if os.environ.get('CARD'): {TURN_OFF}"))
    assert image.ask(CARD="1") == INSPECTED_AS_FALSE


def test_a_plugin_may_change_a_model_only_without_its_accelerator(image):
    other = {f"{MODELS}/other.py": "class Other: pass"}
    image.fill(other | plugin(f"if not os.environ.get('CARD'): {TURN_OFF}"))
    assert image.ask(CARD="1") == INSPECTED_AS_TRUE


def test_a_vendors_platform_that_the_build_did_not_find_is_noticed(image):
    image.fill()
    files = {
        "card.py": "class Card: pass",
        "vllm/platforms.py": "import card; current_platform = card.Card()",
    }
    write_files(image.site, files)
    assert image.ask() == INSPECTED_AS_TRUE


@pytest.mark.parametrize(
    "parent",
    [
        "from vllm.platforms import current_platform\nclass Parent: pass\nParent.supports_pp = not current_platform",
        "from vllm.worker import STEPS\nclass Parent:\n    supports_pp = STEPS > 1",
        "from vllm.worker import STEPS\nif STEPS:\n    class Parent: pass",
        "import a_library_of_the_driver",
    ],
)
def test_a_model_that_may_differ_on_the_accelerator_is_left_out(image, parent):
    image.fill({f"{MODELS}/parent.py": parent, f"{MODELS}/other.py": "class Other: pass"})
    assert list(image.stored()) == ["Other"]


def test_no_plugin_runs_with_a_network(image, tmp_path):
    output = image.fill(plugin(f"open({str(tmp_path / 'ran')!r}, 'w')"), has_network=True)
    assert "gives them a network" in output
    assert not (tmp_path / "ran").exists()


def test_a_damaged_entry_stops_nothing(image):
    image.fill()
    (image.home / "modelinfos/Child.json").write_text("{")
    assert image.ask() == INSPECTED_AS_TRUE


@pytest.mark.parametrize(
    ("files", "reason"),
    [
        ({"vllm/__init__.py": "raise OSError('libdriver.so')"}, "has no accelerator"),
        ({"vllm/__init__.py": "import os; os.kill(os.getpid(), 9)"}, "has no accelerator"),
        ({f"{MODELS}/registry.py": ""}, "has no such cache"),
    ],
)
def test_a_vllm_that_cannot_fill_the_cache_is_a_note(image, files, reason):
    (note,) = [line for line in image.fill(files).splitlines() if line.startswith("vllm-kiln note: ")]
    assert reason in note
    assert image.stored() == {}
