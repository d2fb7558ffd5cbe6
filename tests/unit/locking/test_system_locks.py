"""When the system part makes a lock stale. Locks from before it existed must not become so."""

import json
import shutil

import pytest

from support.site import locker
from vllm_kiln._util.paths import BUILT_IN_DEVICES, STAND_INS
from vllm_kiln._util.platforms import parse_platform
from vllm_kiln.devices.catalog import Catalog
from vllm_kiln.locking.lock_file import read_lock
from vllm_kiln.planning.plan import plan_image

CPU_LOCK = BUILT_IN_DEVICES / "cpu/linux-amd64.lock"


@pytest.mark.parametrize("change", ['system.apt = ["curl"]', 'base.os_image = "ubuntu:24.04"'])
def test_only_a_devices_own_lock_with_a_system_part_goes_stale(images, change):
    own = images.add("mine", f'extends = "cpu"\n{change}') / CPU_LOCK.name
    assert locker(images.load("mine")).state().is_fresh
    shutil.copy(CPU_LOCK, own)
    state = locker(images.load("mine")).state()
    assert (state.is_fresh, "system packages" in state.staleness or "OS image" in state.staleness) == (
        False,
        True,
    )
    own.write_text(
        json.dumps({key: it for key, it in json.loads(own.read_text()).items() if key != "system"})
    )
    assert locker(images.load("mine")).state().is_fresh


def test_every_built_in_device_on_our_base_has_the_same_os():
    locks = [*BUILT_IN_DEVICES.glob("*/linux-amd64.lock"), *STAND_INS.glob("*/linux-amd64.lock")]
    systems = {tuple(read_lock(path).system.os_packages) for path in locks}
    assert [len(it) > 50 for it in systems] == [True]


def test_a_locked_system_layer_needs_no_network():
    device = Catalog().load("cpu-native")
    plan = plan_image(device, parse_platform("amd64"), locker(device).state().lock)
    assert [layer.name for layer in plan.layers if layer.needs_network or layer.reads_site] == []
    assert any(name.startswith("packages/ninja-build_") for name in plan.layers[1].downloads)
