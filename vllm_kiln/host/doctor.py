"""Check everything that building and serving need from this host."""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Callable, Iterator
from functools import partial

import docker
import requests

from vllm_kiln.devices.catalog import Catalog, Device
from vllm_kiln.devices.schema import Hardware
from vllm_kiln.downloads import store
from vllm_kiln.downloads.package_sources import PackageSources, in_parallel
from vllm_kiln.engine.builders import choose_builder
from vllm_kiln.engine.client import DISK_REMEDY, ENGINE_ERRORS, connect, explain_engine_error, find_image
from vllm_kiln.engine.pulling import local_image
from vllm_kiln.errors import KilnError, UnavailableError
from vllm_kiln.host.fit import Finding, examine, fitting_devices
from vllm_kiln.host.machine import Machine
from vllm_kiln.paths import cache_folder
from vllm_kiln.remedies import CLONE3_REMEDY
from vllm_kiln.site.settings import Site

_FIRST_WITH_CLONE3 = [20, 10, 10]
# The smallest image is 2 GB, and a build holds its downloads and a stage beside it.
_LEAST_GIGABYTES, _AMPLE_GIGABYTES = 5, 30


def diagnose(device: Device | None, catalog: Catalog, site: Site, machine: Machine) -> Iterator[Finding]:
    fitting = fitting_devices(catalog, machine)
    try:
        yield from _engine(connect(), device, site)
    except (KilnError, *ENGINE_ERRORS) as error:
        explained = error if isinstance(error, KilnError) else explain_engine_error(error)
        yield Finding("engine", "missing", explained.problem, explained.remedy)
    yield _disk("the tool's cache", str(cache_folder()))
    yield from _mirrors(site, needed=device is None or _downloads_packages(device))
    if fitting:
        names = " or ".join(each.name for each in fitting)
        yield Finding("device", "ok", f"This host's PCI ids fit --device {names}.")
    else:
        yield Finding("device", "ok", "No device names a PCI id of this host; --device cpu needs no card.")
    if chosen := device or next(iter(fitting), None):
        hardware, user = chosen.spec.hardware, chosen.spec.serve.user
        yield from examine(hardware, machine.cards(hardware) or [0], machine, user, catalog)
    else:
        yield from examine(Hardware(), (), machine, "0", catalog)


def _engine(client: docker.DockerClient, device: Device | None, site: Site) -> Iterator[Finding]:
    version = client.version()
    detail = f"Version {version['Version']}, {version['Os']}/{version['Arch']}."
    is_docker = not any("podman" in part["Name"].lower() for part in version.get("Components") or ())
    if is_docker and list(map(int, re.findall(r"\d+", version["Version"]))) < _FIRST_WITH_CLONE3:
        yield Finding("engine", "warning", f"{detail} Newer images may not start threads.", CLONE3_REMEDY)
    else:
        yield Finding("engine", "ok", detail)
    yield Finding("builder", "ok", f"Builds use {choose_builder(client, 'auto').name}.")
    if os.path.isdir(storage := client.info().get("DockerRootDir", "")):
        yield _disk("the engine's storage", storage)
    else:
        remedy = "If the engine is on another machine, run `doctor` there."
        yield Finding(
            "disk", "warning", f"The engine's storage, {storage}, cannot be seen from here.", remedy
        )
    if device and device.spec.base.image:
        yield _base(client, device, site, version["Arch"])


def _base(client: docker.DockerClient, device: Device, site: Site, architecture: str) -> Finding:
    base = device.spec.base
    reference = (base.arm64_image if architecture == "arm64" else "") or base.image
    if local_image(client, reference, site):
        return Finding("base", "ok", f"{reference} is on the engine.")
    can_do_without = (base.pull and site.may_pull) or find_image(client, f"{device.repository}:latest")
    remedy = f"{base.obtain} Or give `build` another with --base-image.".strip()
    return Finding(
        "base", "warning" if can_do_without else "missing", f"{reference} is not on the engine.", remedy
    )


def _disk(purpose: str, folder: str) -> Finding:
    free = shutil.disk_usage(folder).free / 1e9
    detail = f"{free:.0f} GB are free for {purpose}, {folder}."
    if free >= _AMPLE_GIGABYTES:
        return Finding("disk", "ok", detail)
    detail += f" A build needs {_LEAST_GIGABYTES} GB, and an accelerator's may need {_AMPLE_GIGABYTES}."
    return Finding("disk", "missing" if free < _LEAST_GIGABYTES else "warning", detail, DISK_REMEDY)


def _downloads_packages(device: Device) -> bool:
    spec = device.spec
    return bool(not spec.base.image or spec.vllm.source != "base" or spec.python.packages or spec.steps)


def _mirrors(site: Site, *, needed: bool) -> Iterator[Finding]:
    sources = PackageSources(site)
    probes: dict[str, Callable[[], object]] = {
        "The Python index": lambda: list(sources.offers("vllm")),
        "The conda channel": partial(_reach, sources, f"{sources.conda_channel}/noarch/repodata.json"),
    }
    optional = {"apt": site.apt_mirror, "dnf": site.dnf_mirror, "Hugging Face": site.huggingface}
    for name, address in optional.items():
        if address:  # A mirror need not list its top folder.
            probes[f"The {name} mirror"] = partial(_reach, sources, address, tolerated=(403, 404, 405))

    def probe(name: str) -> Finding:
        try:
            probes[name]()
        except UnavailableError as error:
            return Finding(
                "mirrors", "missing" if needed else "warning", f"{name}: {error.problem}", error.remedy
            )
        return Finding("mirrors", "ok", f"{name} answers.")

    yield from in_parallel(probe, list(probes))


def _reach(sources: PackageSources, address: str, tolerated: tuple[int, ...] = ()) -> None:
    try:
        with sources.session.get(address, timeout=store.TIMEOUT[0], stream=True) as response:
            if response.status_code not in tolerated:
                response.raise_for_status()
    except requests.RequestException as error:
        raise store.unreachable(address, error) from None
