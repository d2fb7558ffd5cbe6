"""A process bootstraps once, so each scenario runs in a fork of this one, which has chosen no platform yet."""

import importlib
import multiprocessing
import os
import sys
from pathlib import Path

import pytest
import vllm.platforms
import vllm.plugins

from vllm_kiln_plugin.vendors.vacc_bootstrap import patch

FORK = multiprocessing.get_context("fork")
STEPS = ["regist_mock_module", "patch_torch", "patch_vllm", "patch_vllm_v1", "apply_patches"]
BOOT_FILE = Path(".bootinfos")


@pytest.fixture(autouse=True)
def run(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)

    def run(scenario, *, vendor=True, processes=1, status=0, **variables):
        def child():
            os.environ.update(variables)
            if vendor:
                sys.path.insert(0, str(Path(__file__).parent / "fake_vendor"))
            scenario()

        children = [FORK.Process(target=child) for _ in range(processes)]
        for process in children:
            process.start()
        for process in children:
            process.join()
        output = "".join(capfd.readouterr())
        assert {process.exitcode for process in children} == {status}, output
        return output

    return run


def start():
    patch.apply()
    assert vllm.platforms.current_platform
    vllm.plugins.load_general_plugins()


def cycle():
    return int(BOOT_FILE.read_text().split()[-1])


def test_earlier_importers_see_the_patched_objects_only_with_ours(run):
    def vendor_alone():
        vllm.plugins.load_general_plugins()
        assert sys.modules["vllm.v1.executor.abstract"].ExecutorBase.__init__.__globals__[
            "make_async"
        ] is not (vllm.utils.make_async)
        assert "vllm.executor.executor_base" not in sys.modules

    def ours():
        from vllm.executor import executor_base

        original = executor_base.make_async
        start()
        vendor = sys.modules["vllm_vacc.vllm_patch"]
        assert executor_base.make_async is vllm.utils.make_async is vendor.vacc_make_async
        assert executor_base.SamplerOutput is vendor.VaccSamplerOutput
        assert sys.modules["vllm.executor.executor_base"] is executor_base
        assert vendor.make_async is original

    def both():
        importlib.import_module("vllm.v1.executor.abstract")
        run(vendor_alone)
        run(ours)

    run(both)


@pytest.mark.parametrize("place", ["__init__", "register", "register_model", "nowhere"])
def test_ours_runs_once_wherever_the_vendor_calls_it(run, place):
    def scenario():
        start()
        vendor = sys.modules["vllm_vacc"]
        vendor.exec_patching()
        vllm.plugins.load_general_plugins()
        assert vendor.calls == STEPS
        assert vendor.exec_patching.__name__ == "exec_patching"
        assert patch.state == "applied"

    run(scenario, FAKE_VACC_CALLS_FROM=place)
    assert cycle() == 1


def test_nothing_is_repeated_when_the_vendor_has_patched(run):
    def scenario():
        vendor = importlib.import_module("vllm_vacc")
        start()
        assert vendor.calls == ["the vendor's bootstrap", "patch_vllm", "apply_patches"]

    run(scenario, FAKE_VACC_CALLS_FROM="__init__")
    assert not BOOT_FILE.exists()


# vLLM swallows an Exception from the first two places.
@pytest.mark.parametrize(
    ("step", "place"), list(zip(STEPS, ["__init__", "register"] + ["register_model"] * 3, strict=True))
)
def test_a_failed_step_is_named_and_stops_the_process(run, step, place):
    output = run(start, status=1, FAKE_VACC_FAILS=step, FAKE_VACC_CALLS_FROM=place)
    assert f"step {step} failed: OSError: no driver" in output
    assert "Traceback" not in output
    assert not BOOT_FILE.exists()


def test_another_platform_stops_the_process(run):
    output = run(start, status=1, VLLM_PLUGINS="")
    assert "CpuPlatform, not vllm_vacc.platform.VaccPlatform" in output
    assert not BOOT_FILE.exists()


def test_a_missing_vendor_package_stops_the_process(run):
    assert "vllm_vacc is not installed" in run(start, vendor=False, status=1)


def test_sixteen_processes_at_once_count_sixteen(run):
    together = FORK.Barrier(16)

    def scenario():
        patch.apply()
        vendor = importlib.import_module("vllm_vacc")
        # The last step, and no patching of vLLM, so that all sixteen reach the file at the same moment.
        manager = importlib.import_module("vllm_vacc.manager").VllmPatchManager
        manager.apply_patches = lambda: together.wait(120)
        vendor.exec_patching()

    run(scenario, processes=16)
    assert cycle() == 16


def test_a_rehearsal_counts_its_boot_and_says_what_it_skipped(run):
    def scenario():
        start()
        vllm.plugins.load_general_plugins()
        assert patch.state == "applied"
        assert "steps are skipped" in patch.detail

    run(scenario, vendor=False, KILN_PORTABLE="1", KILN_SIMULATED_CARD="VA16", VLLM_PLUGINS="")
    assert cycle() == 1


def test_portable_mode_with_no_card_needs_nothing(run):
    def scenario():
        start()
        assert patch.state == "not-needed"

    run(scenario, vendor=False, KILN_PORTABLE="1", VLLM_PLUGINS="")
    assert not BOOT_FILE.exists()


def test_undo_gives_the_vendor_its_bootstrap_back(run):
    def scenario():
        patch.apply()
        vendor = importlib.import_module("vllm_vacc")
        patch.undo()
        vendor.exec_patching()
        assert vendor.calls[0] == "the vendor's bootstrap"

    run(scenario)
