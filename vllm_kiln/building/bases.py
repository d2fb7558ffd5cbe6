"""Somebody else's base image: find it at its pinned digest, and probe what it holds."""

import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from packaging.specifiers import SpecifierSet
from packaging.version import InvalidVersion, Version

from vllm_kiln._util.files import value_sha256, write_atomically
from vllm_kiln._util.masking import is_secret
from vllm_kiln._util.paths import in_image_script
from vllm_kiln.building.builder import build_image
from vllm_kiln.building.team_base import build_team_base
from vllm_kiln.devices.catalog import Device
from vllm_kiln.engine.builders import asked_builder, choose_builder
from vllm_kiln.engine.client import Engine, Image
from vllm_kiln.engine.connecting import connect
from vllm_kiln.engine.containers import run_to_end
from vllm_kiln.engine.launch import Launch
from vllm_kiln.errors import BuildError, UnavailableError, last_lines
from vllm_kiln.locking.device_locks import Locker
from vllm_kiln.locking.lock_file import BaseContents
from vllm_kiln.locking.pins import pinned_base
from vllm_kiln.locking.system import System
from vllm_kiln.planning import choices
from vllm_kiln.planning.base_python import RUN_BASE_PYTHON, base_environment_script
from vllm_kiln.planning.input_hash import input_hash
from vllm_kiln.planning.inputs import ImageInputs
from vllm_kiln.planning.order import lockable_system_packages
from vllm_kiln.planning.plan import Plan, make_plan
from vllm_kiln.site.site import Site

_OLDEST_PYTHON = Version("3.10")
_SHELL_OWN = re.compile("_|HOME|HOSTNAME|LC_CTYPE|LESSCLOSE|LESSOPEN|LS_COLORS|OLDPWD|PS1|PWD|SHLVL")
_ABSENT = "kiln-absent: "


@dataclass(frozen=True)
class ProbedBase:
    image: Image
    contents: BaseContents
    environment: Mapping[str, str]
    """What its scripts and venv add to the image's own variables."""
    identity: str = ""
    """What the input hash knows of it: its pinned digest, or a stand-in's own input hash."""


def system_of(engine: Engine, inputs: ImageInputs, base: ProbedBase | None = None) -> System:
    locker = Locker(inputs.device, inputs.platform, engine.site)
    return System(engine, locker, lockable_system_packages(inputs), base.image if base else None)


def probed_base(
    engine: Engine, plan: Plan, builder: str = "auto", *, locked: bool = False, no_cache: bool = False
) -> ProbedBase:
    if stand_in := plan.inputs.stand_in:
        system = system_of(engine, stand_in)
        lock = system.locker.current(locked=locked)
        lock, root, followed = system.prepared(lock, locked=locked, no_cache=no_cache)
        asked = asked_builder(engine, builder)
        image = build_image(
            engine, make_plan(stand_in, followed), root, builder=asked, no_cache=no_cache
        ).image
        engine.tag(image.id, plan.base_image)  # The name that a rendered Dockerfile starts from.
        identity = input_hash(stand_in, lock.inputs, lock, "")
    elif source := plan.inputs.team_dockerfile:
        image = build_team_base(choose_builder(engine, builder), plan, source, no_cache=no_cache)
        identity = source.identity
    else:
        image, identity = pinned_base(engine, plan.locker(engine.site), locked=locked)
    probed = probe_base(engine, image, plan.device)
    entrypoint = image.config.get("Entrypoint") or []
    is_settled = choices.says_how_to_start(plan.device) or choices.needs_no_carrying_over(entrypoint)
    if plan.inputs.team_dockerfile and not is_settled:
        engine.site.progress.note(
            f"{plan.device.spec.base.dockerfile}: the ENTRYPOINT of the image in its FROM is not run. "
            "If the server needs it, list it in serve.start_scripts."
        )
    return replace(probed, identity=identity)


def base_to_lock_against(plan: Plan, site: Site) -> BaseContents | None:
    """What the device declares serves for a base that is not at hand, which spares a pull of many gigabytes."""
    device, base = plan.device, plan.device.spec.base
    if not plan.base_image:
        return None
    if base.python and base.glibc and not (device.stand_in or device.base_given or is_at_hand(plan, site)):
        site.progress.note(
            f"{plan.base_image} is not here for {plan.platform}; locking against what {device.name} declares."
        )
        # A package counts as there if base.requires gives its exact version or its lowest.
        bounds = {
            name: re.search(r"[=>~]=(\d[\w.+]*?)(\.\*)?(,|$)", it) for name, it in base.requires.items()
        }
        packages = {name: bound[1] for name, bound in bounds.items() if bound}
        packages |= {"vllm": device.spec.vllm.version} if device.spec.vllm.source == "base" else {}
        return BaseContents(python=base.python, glibc=base.glibc, packages=packages)
    try:
        return probed_base(connect(site), plan).contents
    except UnavailableError as error:
        without = "" if device.stand_in else "\nTo lock without the base, declare base.python and base.glibc."
        raise UnavailableError(error.problem, (error.remedy + without).strip()) from None


def is_at_hand(plan: Plan, site: Site) -> bool:
    with suppress(UnavailableError):
        image = connect(site).local(plan.base_image, str(plan.platform))
        return image is not None and image.platform == str(plan.platform)
    return False


def probe_base(engine: Engine, image: Image, device: Device) -> ProbedBase:
    facts = _probed(engine, image, device, "probe_base", _without_proxies)
    added = added_variables(image, facts.pop("environment"), device.spec.not_secret)
    probed = ProbedBase(image, BaseContents.model_validate(facts), added)
    if choices.inherits_portable_mode(device):
        signs = _probed(engine, image, device, "probe_accelerator", list)
        if signs:
            raise choices.portable_on_accelerator(device, signs)
    if "vllm" in probed.contents.packages:
        choices.refuse_replacing_vllm(device, probed.contents.packages["vllm"])
    if misfits := "".join(f"\n  {line}" for line in _misfits(probed.contents, device)):
        raise BuildError(
            f"The base {device.spec.base.dockerfile or image.reference} does not fit {device.name}:{misfits}",
            "Supply the base that the device names, or extend the device and set the keys in brackets.",
        )
    return probed


def _probed(engine: Engine, image: Image, device: Device, name: str, kept: Callable[[Any], Any]) -> Any:
    """What is `kept` of the JSON that the script of that name prints in the image. It runs once for each image."""
    base = device.spec.base
    # A stand-in has none of the vendor's folders.
    expected = [] if device.rehearsal else [it for it in (*base.env_scripts, base.venv) if it.startswith("/")]
    script = f'for path in "${{@:3}}"; do [ -e "$path" ] || echo "{_ABSENT}$path"; done\n'
    # On a portable image of ours, Python would start with that mode's variables, which are not the base's own.
    # The new image turns the mode on again if its device is portable.
    script += '[ -z "$KILN_PORTABLE" ] || export KILN_PORTABLE=0\n'
    script += f'{base_environment_script(base)}set -- "$1" "$2"\n{RUN_BASE_PYTHON}'
    # Interactive, because vendors set variables in a .bashrc that returns early otherwise.
    arguments = ["-ic", script, "probe", "-c", in_image_script(name), *expected]
    stored = (
        engine.site.cache.folder("probes") / f"{value_sha256([image.id, image.platform, arguments])}.json"
    )
    if not stored.exists():
        with engine.site.progress.step(f"Probe {image.reference}", "base"):
            write_atomically(stored, json.dumps(kept(_run_probe(engine, image, arguments))))
    return json.loads(stored.read_text())


def added_variables(image: Image, found: Mapping[str, str], not_secret: Sequence[str] = ()) -> dict[str, str]:
    """What a shell in the image has beyond the image's own variables, without secrets."""
    own = dict(entry.split("=", 1) for entry in image.config.get("Env") or ())
    return {
        name: value
        for name, value in found.items()
        if own.get(name) != value and name.isidentifier() and "\n" not in value
        if not _SHELL_OWN.fullmatch(name)
        if name in not_secret or not is_secret(name, value)
    }


def _run_probe(engine: Engine, image: Image, arguments: list[str]) -> Any:
    output = run_to_end(engine, Launch(image.id, "probe", arguments, "bash", platform=image.platform), 300)
    lines = output.stdout.splitlines()
    if absent := [line.removeprefix(_ABSENT) for line in lines if line.startswith(_ABSENT)]:
        raise BuildError(
            f"The base {image.reference} has no {', '.join(absent)}.",
            "Supply the base that the device names, or extend the device and correct base.venv and base.env_scripts.",
        )
    if output.exit_code != 0 or not lines:
        raise BuildError(
            f"The base {image.reference} has no bash, or no Python 3.10+ on its PATH:\n{last_lines(output.stderr, 3)}",
            "If its Python is in a venv, name that as base.venv in a device that extends this one.",
        )
    return json.loads(lines[-1])


def _without_proxies(facts: dict[str, Any]) -> dict[str, Any]:
    # A proxy in a vendor's .bashrc belongs to the vendor's network, and may hold a password.
    facts["environment"] = {n: v for n, v in facts["environment"].items() if not n.lower().endswith("_proxy")}
    return facts


def _misfits(contents: BaseContents, device: Device) -> Iterator[str]:
    spec, packages = device.spec, contents.packages
    if Version(contents.python) < _OLDEST_PYTHON or not contents.glibc:
        yield f"it has Python {contents.python} on glibc {contents.glibc or 'none'}; 3.10+ on glibc is needed"
    if spec.vllm.source == "base":
        accepted = (spec.vllm.version, *spec.vllm.base_versions)
        if _public(packages.get("vllm", "")) not in map(_public, accepted):
            has = f"vLLM {packages['vllm']}" if "vllm" in packages else "no vLLM (--vllm-source supplies one)"
            yield f"it has {has}, but {spec.vllm.version} is needed [vllm.version, vllm.base_versions]"
    for name, wanted in spec.base.requires.items():
        version = _public(packages.get(name, ""))
        if wanted and (version is None or not SpecifierSet(wanted).contains(version, prereleases=True)):
            has = f"{name} {packages[name]}" if name in packages else f"no {name}"
            yield f"it has {has}, but {name}{wanted} is needed [base.requires]"


def _public(version: str) -> Version | None:
    with suppress(InvalidVersion):
        return Version(version.partition("+")[0])
    return None
