"""Check everything that building and serving need from this host."""

import os
import shutil
from collections.abc import Callable, Iterator
from functools import partial

from vllm_kiln._util.platforms import parse_platform
from vllm_kiln.devices.catalog import Catalog
from vllm_kiln.devices.device import Device
from vllm_kiln.downloads.packages import Packages, in_parallel
from vllm_kiln.engine.builders import choose_builder
from vllm_kiln.engine.client import DISK_REMEDY, ENGINE_ERRORS, Engine, explain_engine_error
from vllm_kiln.engine.connecting import connect
from vllm_kiln.engine.machine import RemoteMachine, visible_machine
from vllm_kiln.errors import KilnError, UnavailableError
from vllm_kiln.host.fit import Finding, examine
from vllm_kiln.host.hardware import Hardware
from vllm_kiln.host.machine import Machine, this_machine
from vllm_kiln.site.site import Site

# The smallest image is 2 GB, and a build also needs room for its downloads and its layers.
_LEAST_GIGABYTES = 5
_AMPLE_GIGABYTES = 30


def diagnose(device: Device | None, catalog: Catalog, site: Site) -> Iterator[Finding]:
    machine: Machine | None = this_machine(site.environment)
    try:
        engine = connect(site)
        devices = [device] if device else catalog.select(["all"])
        yield Finding("engine", "ok", f"{engine.traits}, for {engine.platform}.")
        yield from engine.traits.limits(device.spec.hardware if device else Hardware())
        machine = visible_machine(engine, *(other.spec.hardware for other in devices))
        yield from _check_engine(engine, device, machine)
    except (KilnError, *ENGINE_ERRORS) as error:
        explained = error if isinstance(error, KilnError) else explain_engine_error(error)
        yield Finding("engine", "missing", explained.problem, explained.remedy)
    yield _check_disk(
        f"the tool's cache, {site.cache.root}", shutil.disk_usage(site.cache.folder("scratch")).free
    )
    yield from _check_mirrors(site, needed=device is None or _downloads_packages(device))
    if machine is None:
        detail = "The engine's host is another machine, and has no image of ours yet to look at it with."
        yield Finding("device", "warning", detail, "Build any device, then run `doctor` again.")
        return
    yield from _check_host(device, catalog, machine)


def _check_host(device: Device | None, catalog: Catalog, machine: Machine) -> Iterator[Finding]:
    """If no device is given, the first one that fits the host is examined."""
    fitting = catalog.fitting(machine)
    if fitting:
        yield Finding("device", "ok", f"This host's PCI ids fit --device {' or '.join(fitting)}.")
    else:
        yield Finding(
            "device", "ok", "No device names a PCI id of this host; --device cpu needs no accelerator."
        )
    if device is None and fitting:
        device = catalog.load(fitting[0])
    if device:
        hardware = device.spec.hardware
        cards = machine.cards(hardware) or [0]
        yield from examine(hardware, cards, machine, device.spec.serve.user, lambda: fitting)
    else:
        yield from examine(Hardware(), (), machine, "0", lambda: fitting)


def _check_engine(engine: Engine, device: Device | None, machine: Machine | None) -> Iterator[Finding]:
    yield Finding("builder", "ok", f"Builds use {choose_builder(engine, 'auto').name}.")
    traits = engine.traits
    if isinstance(machine, RemoteMachine):
        yield _check_disk(f"the engine's images on {traits.host}", machine.free_bytes)
    elif not traits.is_remote and os.path.isdir(traits.image_folder):
        folder = traits.image_folder
        yield _check_disk(f"the engine's images, {folder}", shutil.disk_usage(folder).free)
    else:
        detail = (
            f"The disk that contains the engine's images, {traits.data_folder}, cannot be seen from here."
        )
        yield Finding("disk", "warning", detail, "Check it on the engine's host.")
    if device and device.spec.base.image and not device.spec.base.dockerfile:
        yield _check_base(engine, device)


def _check_base(engine: Engine, device: Device) -> Finding:
    base = device.spec.base
    reference = device.base_image(parse_platform(engine.platform))
    if engine.local(reference):
        return Finding("base", "ok", f"{reference} is on the engine.")
    may_pull = base.pull and engine.site.settings.may_pull
    can_do_without = may_pull or engine.find(f"{device.repository}:latest") is not None
    detail = f"{reference} is not on the engine."
    remedy = f"{base.obtain} Or give `build` another with --base-image.".strip()
    return Finding("base", "warning" if can_do_without else "missing", detail, remedy)


def _check_disk(purpose: str, free_bytes: int) -> Finding:
    free = free_bytes / 1e9
    detail = f"{free:.0f} GB are free for {purpose}."
    if free >= _AMPLE_GIGABYTES:
        return Finding("disk", "ok", detail)
    detail += f" A build needs {_LEAST_GIGABYTES} GB, and an accelerator's may need {_AMPLE_GIGABYTES}."
    return Finding("disk", "missing" if free < _LEAST_GIGABYTES else "warning", detail, DISK_REMEDY)


def _downloads_packages(device: Device) -> bool:
    spec = device.spec
    return bool(not spec.base.image or spec.vllm.source != "base" or spec.python.packages or spec.steps)


def _check_mirrors(site: Site, *, needed: bool) -> Iterator[Finding]:
    sources = Packages(site)
    settings = site.settings

    def reach(address: str, tolerated: tuple[int, ...] = ()) -> None:
        with sources.get(address, tolerated, timeout=(15, 15)):
            pass

    def ask_the_indexes() -> None:
        list(sources.offers("vllm"))
        sources.indexes.check_refusals(strict=False)

    probes: dict[str, Callable[[], object]] = {
        "The Python index": ask_the_indexes,
        "The conda channel": partial(reach, f"{sources.conda_channel}/noarch/repodata.json"),
    }
    optional = {**settings.system_mirrors, "dnf": settings.dnf_mirror, "Hugging Face": settings.huggingface}
    for name, address in optional.items():
        if address:  # A mirror need not list its top folder.
            probes[f"The {name} mirror"] = partial(reach, address, tolerated=(403, 404, 405))

    def probe(name: str) -> Finding:
        try:
            probes[name]()
        except UnavailableError as error:
            detail = f"{name}: {error.problem}"
            return Finding("mirrors", "missing" if needed else "warning", detail, error.remedy)
        return Finding("mirrors", "ok", f"{name} answers.")

    yield from in_parallel(probe, list(probes))
