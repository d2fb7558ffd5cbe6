import json

import pytest

from support.patch_site import PLUGIN, PatchSite

WRAP = """
print("loaded")
@patch.wrap("vllm.sizes:size", signature="(x)")
def double(original, x): return 2 * original(x)
"""
SERVE = """
import vllm.entrypoints.openai.api_server as app
try:
    {}
except BaseException:
    pass
app.build_app()
print("serving")
"""
VENDOR = "[vllm.platform_plugins]\ncard = vendor:platform\n[vllm.general_plugins]\nhijack = vendor.hijack:run"
PLUGINS = """
from importlib.metadata import entry_points
def load_general_plugins():
    for point in entry_points(group="vllm.general_plugins"):
        try: point.load()()
        except Exception: pass
"""
LOAD = "import vllm.plugins; vllm.plugins.load_general_plugins()"


@pytest.fixture
def site(tmp_path):
    made = PatchSite(tmp_path)
    made.write(
        {
            "vllm/__init__.py": "",
            "vllm/sizes.py": "def size(x): return x",
            "vllm/plugins.py": PLUGINS,
            "vllm/entrypoints/openai/api_server.py": "def build_app(): pass",
            "vllm-1.dist-info/METADATA": "Name: vllm\nVersion: 0.11.1.dev0+cpu",
        }
    )
    return made


def add_vendor(site, hijack="def run(): pass"):
    site.write(
        {"vendor-1.dist-info/entry_points.txt": VENDOR, "vendor/__init__.py": "", "vendor/hijack.py": hijack}
    )


def test_a_start_that_imports_no_target_loads_almost_nothing(site):
    site.installed(WRAP)
    script = "import sys; print(*sys.modules)"
    hooked = set(site.output(script, **site.server))
    site.hook.unlink()
    added = {name.removeprefix("vllm_kiln_plugin.") for name in hooked - set(site.output(script))}
    ours = {"vllm_kiln_plugin", "startup", "fips", "import_hooks", "process_report", "runtime"}
    ours |= {f"runtime.{name}" for name in ("checkpoints", "errors", "index", "registry", "stopping")}
    assert added - {"__future__"} == ours


def test_a_spawned_worker_is_patched_once_whatever_loads_twice(site):
    site.installed(WRAP)
    script = """
        import importlib, multiprocessing, vllm_kiln_plugin.startup as startup
        from vllm.sizes import size
        from vllm_kiln_plugin.runtime import arm
        importlib.reload(startup)
        arm("my_fix.py").apply()
        def work(): print(size(2))
        if __name__ == "__main__":
            print(size(1), flush=True)
            multiprocessing.get_context("spawn").Process(target=work).start()
    """
    assert site.output(script, VLLM_PLUGINS="") == ["loaded", "2", "loaded", "4"]
    assert site.output("from vllm.sizes import size; print(size(1))", KILN_PATCHES="off") == ["1"]


def test_a_vendors_plugin_cannot_overwrite_it(site):
    add_vendor(site, "import vllm.sizes\ndef run(): vllm.sizes.size = lambda x: x + 10")
    site.installed(WRAP, 'processes=["front-end"]')
    script = SERVE.format(f"import vllm.sizes; {LOAD}; print(vllm.sizes.size(1))")
    assert site.output(script, **site.server) == ["loaded", "22", "serving"]
    [report] = site.reports()
    assert report["patches"] == {"my-fix": {"state": "applied", "detail": ""}}
    assert report["patch_processes"] == {"my-fix": ["front-end"]}


@pytest.mark.parametrize(
    ("body", "files", "action", "message"),
    [
        (WRAP + "import absent", {}, "import vllm.sizes", "my-fix failed: ModuleNotFoundError"),
        (WRAP, {"vllm/sizes.py": "def size(x, y=1): pass"}, "import vllm.sizes", "(x, y), but"),
        (WRAP, {}, "pass", "needed in the front-end process, but vllm.sizes has not been imported"),
        (WRAP, {"vendor/hijack.py": "import driver"}, LOAD, "plugin hijack cannot be imported"),
        (WRAP, {"../../../../home/runtime-patches/index": "junk"}, "pass", "cannot read"),
        (WRAP, {"vllm_kiln_plugin.pth": ""}, LOAD, "did not run vllm_kiln_plugin.pth"),
    ],
)
def test_a_server_never_runs_unpatched(site, body, files, action, message):
    add_vendor(site)
    points = (PLUGIN / "pyproject.toml").read_text().partition('"vllm.general_plugins"]\n')[2].splitlines()[0]
    site.write({"kiln-1.dist-info/entry_points.txt": "[vllm.general_plugins]\n" + points.replace('"', "")})
    site.installed(body, 'processes=["front-end"]')
    site.write(files)
    result = site.run(SERVE.format(action), **site.server)
    assert result.returncode == 4
    assert "serving" not in result.stdout
    assert "Traceback" not in result.stderr
    assert message in result.stderr


def test_portable_mode_does_not_wait_for_the_vendors_modules(site):
    add_vendor(site)
    site.installed('@patch.wrap("vendor.hijack:run")\ndef run(original): pass', 'processes=["front-end"]')
    assert site.output(SERVE.format("pass"), KILN_PORTABLE="1", **site.server) == ["serving"]
    assert site.reports()[0]["patches"]["my-fix"]["state"] == "not-needed"


def test_the_declared_version_decides_the_range(site):
    file = site.patch(WRAP, 'versions={"vllm": "==0.11.0"}')
    script = "import vllm.sizes; print(vllm.sizes.size(1))"
    refused = site.install(file)
    assert refused.returncode == 4
    assert not site.home.exists()
    assert "for vllm ==0.11.0, not 0.11.1.dev0+cpu" in refused.stderr
    assert "skipped" in site.install(file, "--inherited", "my-fix").stdout
    assert site.output(script) == ["1"]
    site.install(file, "--version", "vllm=0.11.0")
    assert site.output(script) == ["loaded", "2"]


def test_install_and_audit_read_the_packages_without_importing_them(site):
    site.write({"vllm/__init__.py": "raise SystemExit('imported')"})
    assert site.install(site.patch(WRAP)).returncode == 0
    audit = (
        "from vllm_kiln_plugin import manifest\nfrom vllm_kiln_plugin.runtime.check import check_installed\n"
    )
    audit += "[found] = check_installed(manifest.home()); print(found['status'], found['fails_build'])"
    assert site.output(audit) == ["ok", "False"]
    site.write({"vllm/sizes.py": "def size(x, *, unit=1): pass"})
    assert site.output(audit) == ["changed", "True"]
    refused = site.install(site.patch(WRAP, name="other"))
    assert refused.returncode == 4
    assert (
        "vllm.sizes:size has the signature (x, *, unit), but the patch was written for (x)" in refused.stderr
    )
    assert sorted(path.name for path in site.home.glob("*/*")) == ["index", "my-fix.py"]
    assert site.install("no-such-id").returncode == 2
    assert site.install("my_fix.py", "my_fix.py").returncode == 2


@pytest.mark.parametrize(
    ("variables", "removed", "code", "message"),
    [
        ({"VLLM_PLUGINS": "hijack"}, "", 2, "leaves out the vendor's platform plugin, card"),
        ({"VLLM_PLUGINS": "card"}, "", 0, "leaves out the vendor's hijack"),
        ({"VLLM_PLUGINS": "", "KILN_PORTABLE": "1"}, "", 0, "KV cache"),
        ({"KILN_PATCHES": "off"}, "", 0, "UNPATCHED, without my-fix"),
        ({"KILN_PATCHES": "0"}, "", 2, "must be on or off"),
        ({}, "vllm_kiln_plugin.pth", 3, "did not run vllm_kiln_plugin.pth"),
        ({}, "runtime-patches", 3, "lacks my-fix"),
    ],
)
def test_the_entrypoint_says_what_would_be_missing(site, variables, removed, code, message):
    add_vendor(site)
    site.installed(WRAP)
    spec = {"serve": {"args": [], "kv_cache_share": 0}, "vllm": {"version": "0.32.0"}}
    (site.home / "device.json").write_text(
        json.dumps({"format": 1, "runtime_patches": ["my-fix"], "spec": spec})
    )
    (site.folder / "venv/bin/vllm").write_text("#!/bin/sh\n")
    (site.folder / "venv/bin/vllm").chmod(0o755)
    if removed:
        next(site.folder.rglob(removed)).rename(site.folder / "removed")
    folders = dict.fromkeys(("HOME", "TMPDIR", "KILN_STATE_DIR"), str(site.folder))
    result = site.python("-m", "vllm_kiln_plugin.entrypoint", "model", **folders, **variables)
    assert result.returncode == code, result.stderr
    assert message in result.stderr, result.stderr
