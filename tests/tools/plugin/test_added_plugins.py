import json

import pytest

from tests.support.patch_site import PatchSite

# As vLLM does it: the variable chooses, and a failed import is only logged.
LOADER = """
import os
from importlib.metadata import entry_points
def load(group):
    allowed = os.environ.get("VLLM_PLUGINS")
    for point in entry_points(group=group):
        if allowed is None or point.name in allowed.split(","):
            try: function = point.load()
            except Exception: continue
            function()
"""
SERVE = "import vllm.plugins; vllm.plugins.load('{}'); print('serving')"
AUDIT = """
import json
from vllm_kiln_plugin.audit.added_plugins import added_plugins
from vllm_kiln_plugin.audit.image import Image
print(json.dumps(added_plugins(Image())))
"""
GENERAL = "vllm.general_plugins"
GOOD = "def register(): print('registered')"
MOVED = "from vllm.moved import Thing"
NO_DRIVER = "import ctypes; ctypes.CDLL('libcard.so.1')"
CPU = {"serve": {"portable": True}}
CARD = {"hardware": {"name": "A card", "driver_libraries": ["libcard.so*"]}}


@pytest.fixture
def site(tmp_path):
    made = PatchSite(tmp_path)
    made.write({"vllm/__init__.py": "", "vllm/plugins.py": LOADER})
    (made.home / "installed").mkdir(parents=True)
    describe(made, CPU)
    return made


def describe(site, spec, **facts):
    spec = {"serve": {}, "vllm": {"version": "0.32.0"}, **spec}
    spec["serve"] = {"args": [], "kv_cache_share": 0, **spec["serve"]}
    (site.home / "device.json").write_text(json.dumps({"format": 1, "spec": spec, **facts}))


def add(site, name, code, *groups, layer="dependencies"):
    points = "".join(f"[{group}]\n{name} = {name}:register\n" for group in groups or [GENERAL])
    info = f"{name}-1.dist-info"
    site.write(
        {
            f"{info}/METADATA": f"Name: {name}\nVersion: 1\n",
            f"{info}/entry_points.txt": points,
            f"{name}.py": code,
        }
    )
    record = site.home / f"installed/{layer}.json"
    earlier = json.loads(record.read_text())["packages"] if record.exists() else {}
    record.write_text(json.dumps({"format": 1, "packages": {**earlier, name: "1"}}))


def audit(site, **variables):
    return json.loads(site.run(AUDIT, **variables).stdout)


def entrypoint(site, **variables):
    """Its `vllm` prints the plugins that it may load."""
    program = site.folder / "venv/bin/vllm"
    program.write_text('#!/bin/sh\necho "${VLLM_PLUGINS-unset}"\n')
    program.chmod(0o755)
    folders = dict.fromkeys(("HOME", "TMPDIR", "KILN_STATE_DIR"), str(site.folder))
    return site.python("-m", "vllm_kiln_plugin.entrypoint", "model", **folders, **variables)


@pytest.mark.parametrize("group", [GENERAL, "vllm.stat_logger_plugins", "vllm.platform_plugins"])
def test_the_python_api_loads_an_added_plugin_in_portable_mode(site, group):
    add(site, "team", GOOD, group)
    assert site.output(SERVE.format(group), KILN_PORTABLE="1") == ["registered", "serving"]


def test_portable_mode_hides_only_what_comes_with_the_accelerator(site):
    describe(site, CARD | {"base": {"image": "theirs"}, "python": {"protected": ["kit"]}})
    add(site, "team", GOOD)
    add(site, "card", GOOD, GENERAL, "vllm.platform_plugins")
    add(site, "kit", GOOD)
    add(site, "bundled", GOOD, layer="base")
    assert entrypoint(site, KILN_PORTABLE="1").stdout == "team,kiln_portable,kiln_patches\n"


def test_a_foreign_image_keeps_its_plugins_on_the_portable_kernels(site):
    describe(site, CPU | {"python": {"protected": ["*"]}}, lent=True)
    add(site, "team", GOOD, layer="base")
    add(site, "card", GOOD, "vllm.platform_plugins", layer="base")
    assert entrypoint(site, KILN_PORTABLE="1").stdout == "team,kiln_portable,kiln_patches\n"


@pytest.mark.parametrize(("group", "names"), [(GENERAL, "unset"), ("vllm.endpoint_plugins", "team")])
def test_a_card_names_its_plugins_only_where_vllm_needs_that(site, group, names):
    describe(site, CARD)
    add(site, "team", GOOD, group)
    assert entrypoint(site).stdout == f"{names}\n"


def test_a_plugin_that_the_user_leaves_out_is_named(site):
    add(site, "team", GOOD)
    assert "WARNING: VLLM_PLUGINS leaves out team's plugin team" in entrypoint(site, VLLM_PLUGINS="x").stderr


@pytest.mark.parametrize("group", [GENERAL, "vllm.io_processor_plugins"])
def test_a_server_stops_at_a_plugin_that_cannot_be_imported(site, group):
    add(site, "team", MOVED, group)
    result = site.run(SERVE.format(group), KILN_PORTABLE="1", **site.server)
    assert result.returncode == 4
    assert "team's plugin team" in result.stderr.splitlines()[-1]


def test_only_a_server_with_no_card_does_without_a_plugin_that_needs_the_driver(site):
    describe(site, CARD)
    add(site, "team", NO_DRIVER)
    without_card = site.run(SERVE.format(GENERAL), KILN_PORTABLE="1", **site.server)
    assert without_card.stdout == "serving\n"
    assert "WARNING" in without_card.stderr
    assert site.run(SERVE.format(GENERAL), **site.server).returncode == 4


def test_the_audit_skips_a_device_that_adds_no_plugin(site):
    assert audit(site) == ["skipped", "the device adds no vLLM plugin"]


def test_the_audit_names_the_package_the_entry_point_and_the_exception(site):
    add(site, "good", GOOD)
    add(site, "team", MOVED)
    assert audit(site) == [
        "failed",
        "team's plugin team (team:register, in vllm.general_plugins) cannot be imported: "
        "ModuleNotFoundError: No module named 'vllm.moved'",
    ]


@pytest.mark.parametrize(
    ("device", "code", "status"),
    [
        (CPU, "print('noise'); " + "register = print", "passed"),
        (CPU, "", "failed"),
        (CPU, "import os; os.abort()", "failed"),
        (CPU, "raise SystemExit(0)", "failed"),
        (CPU, NO_DRIVER, "failed"),
        (CARD, NO_DRIVER, "skipped"),
        (CARD, "import torch_card", "skipped"),
        (CARD, "import torch; torch.open_card()", "skipped"),
        (CARD, "import torch; torch.moved", "failed"),
        (CARD, "import ctypes; ctypes.CDLL('libother.so')", "failed"),
        (CARD, "raise RuntimeError('a fault')", "failed"),
        (CARD, MOVED, "failed"),
    ],
)
def test_the_audit_excuses_only_the_lack_of_a_card(site, device, code, status):
    describe(site, device)
    site.write({"torch.py": "def open_card(): raise RuntimeError('no driver')"})
    add(site, "team", code)
    assert audit(site)[0] == status


def test_a_bases_variable_may_not_hide_a_plugin(site):
    add(site, "team", GOOD)
    status, detail = audit(site, VLLM_PLUGINS="card")
    assert status == "failed"
    assert 'set VLLM_PLUGINS = "card,team" under [env]' in detail


def test_the_device_may_turn_a_plugin_off(site):
    describe(site, CPU | {"env": {"VLLM_PLUGINS": "good"}})
    add(site, "good", GOOD)
    add(site, "team", MOVED)
    assert audit(site, VLLM_PLUGINS="good")[0] == "passed"
