"""Somebody else's base image: find it at its pinned digest, and probe what it contains."""

import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from packaging.specifiers import SpecifierSet
from packaging.version import InvalidVersion, Version

from vllm_kiln._util.files import value_sha256, write_atomically
from vllm_kiln._util.masking import is_secret
from vllm_kiln._util.paths import in_image_script
from vllm_kiln.building.builder import build_image
from vllm_kiln.building.team_base import build_team_base, find_parent
from vllm_kiln.devices.device import Device
from vllm_kiln.engine.builders import asked_builder, choose_builder
from vllm_kiln.engine.client import Engine, Image
from vllm_kiln.engine.connecting import connect
from vllm_kiln.engine.containers import run_to_end
from vllm_kiln.engine.launch import Launch
from vllm_kiln.errors import BuildError, UnavailableError, last_lines
from vllm_kiln.locking.device_locks import Locker
from vllm_kiln.locking.lock_file import BaseContents
from vllm_kiln.locking.pins import base_by_name, name_at_pin, pin_image, pinned_base
from vllm_kiln.locking.resolve import resolve
from vllm_kiln.locking.system import System
from vllm_kiln.planning import choices
from vllm_kiln.planning.base_python import RUN_BASE_PYTHON, base_environment_script
from vllm_kiln.planning.input_hash import base_identity
from vllm_kiln.planning.inputs import ImageInputs
from vllm_kiln.planning.lock_request import lock_request
from vllm_kiln.planning.order import lockable_system_packages
from vllm_kiln.planning.plan import Plan, make_plan
from vllm_kiln.site.site import Site

_OLDEST_PYTHON = Version("3.10")
_SHELL_OWN = re.compile("_|HOME|HOSTNAME|LC_CTYPE|LESSCLOSE|LESSOPEN|LS_COLORS|OLDPWD|PS1|PWD|SHLVL")
_EXACT_OR_LOWEST = re.compile(r"[=>~]=(\d[\w.+]*?)(\.\*)?(,|$)")
_ABSENT = "kiln-absent: "


@dataclass(frozen=True)
class ProbedBase:
    image: Image
    contents: BaseContents
    environment: Mapping[str, str]
    """What its scripts and venv add to the image's own variables."""
    identity: str = ""
    """What the input hash knows of it: its pinned digest, or a stand-in's own input hash."""


@dataclass(frozen=True)
class DeviceBase:
    """The `BaseFinder` of one device. It finds or builds the base once, when that is first needed."""

    plan: Plan
    site: Site
    build_engine: Engine | None = None
    """None for `lock`, which connects only if it has to."""
    builder: str = "auto"
    locked: bool = False
    no_cache: bool = False

    @property
    def is_for_build(self) -> bool:
        return self.build_engine is not None

    def engine(self) -> Engine:
        return self.build_engine or connect(self.site)

    def fetch(self, name: str) -> None:
        if source := self.plan.inputs.team_dockerfile:
            find_parent(self.engine(), source, name)
        else:
            base_by_name(self.engine(), self.plan.locker(self.site))

    def is_at_hand(self) -> bool:
        return is_at_hand(self.plan, self.site)

    @cached_property
    def probed(self) -> ProbedBase | None:
        if not self.plan.base_image:
            return None
        return probed_base(self.engine(), self.plan, self.builder, locked=self.locked, no_cache=self.no_cache)

    def image(self) -> Image | None:
        return self.probed.image if self.probed else None

    def contents(self) -> BaseContents | None:
        if not self.is_for_build:
            return base_to_lock_against(self.plan, self.site)
        return self.probed.contents if self.probed else None


def system_of(engine: Engine, inputs: ImageInputs, base: ProbedBase | None = None) -> System:
    locker = Locker(inputs.device, inputs.platform, engine.site)
    return System(engine, locker, lockable_system_packages(inputs), base.image if base else None)


def probed_base(
    engine: Engine, plan: Plan, builder: str = "auto", *, locked: bool = False, no_cache: bool = False
) -> ProbedBase:
    """It follows the pins that are there, and writes none. `locked` is for a stand-in's own lock."""
    inputs = plan.inputs
    if inputs.stand_in:
        image = _build_stand_in(engine, inputs.stand_in, builder, locked=locked, no_cache=no_cache)
        engine.tag(image.id, plan.base_image)  # The name that a rendered Dockerfile starts from.
    elif inputs.team_dockerfile:
        pinned = lock_request(inputs, engine.site).pins.images(engine)
        chosen = choose_builder(engine, builder)
        image = build_team_base(chosen, plan, inputs.team_dockerfile, no_cache=no_cache, pinned=pinned)
    else:
        image = pinned_base(engine, plan.locker(engine.site))
    _note_unpinned_images(engine, inputs)
    probed = probe_base(engine, image, plan.device)
    if inputs.team_dockerfile:
        _note_unused_entrypoint(image, plan.device, engine.site)
    return replace(probed, identity=base_identity(inputs, engine.site))


def _build_stand_in(
    engine: Engine, stand_in: ImageInputs, builder: str, *, locked: bool, no_cache: bool
) -> Image:
    request = lock_request(stand_in, engine.site)
    resolve(request, DeviceBase(make_plan(stand_in), engine.site, engine), locked=locked)
    lock = request.locker.current(locked=locked)
    ready = system_of(engine, stand_in).prepare(lock, locked=locked, no_cache=no_cache)
    plan = make_plan(stand_in, ready.followed)
    asked = asked_builder(engine, builder)
    return build_image(engine, plan, ready.root, builder=asked, no_cache=no_cache).image


def _note_unpinned_images(engine: Engine, inputs: ImageInputs) -> None:
    pins = lock_request(inputs, engine.site).pins
    for name in pins.missing():
        image = engine.local(name, pins.platforms[name])
        if image:
            engine.site.progress.note(
                f"{name} is not pinned, so this takes what it is here: {pin_image(engine, image, name).identity}. "
                f"To pin it, run `lock --device {inputs.device.name}`."
            )


def _note_unused_entrypoint(image: Image, device: Device, site: Site) -> None:
    entrypoint = image.config.get("Entrypoint") or []
    if not (choices.says_how_to_start(device) or choices.needs_no_carrying_over(entrypoint)):
        site.progress.note(
            f"{device.spec.base.dockerfile}: the ENTRYPOINT of the image in its FROM is not run. "
            "If the server needs it, list it in serve.start_scripts."
        )


def base_to_lock_against(plan: Plan, site: Site) -> BaseContents | None:
    """What the device declares serves for a base that is not at hand, which spares a pull of many gigabytes."""
    if not plan.base_image:
        return None
    device = plan.device
    declares_base = bool(device.spec.base.python and device.spec.base.glibc)
    if declares_base and not (device.stand_in or device.base_given or is_at_hand(plan, site)):
        site.progress.note(
            f"{plan.base_image} is not here for {plan.platform}; locking against what {device.name} declares."
        )
        return _declared_contents(device)
    try:
        return probed_base(connect(site), plan).contents
    except UnavailableError as error:
        remedy = error.remedy
        if not device.stand_in:
            remedy += "\nTo lock without the base, declare base.python and base.glibc."
        raise UnavailableError(error.problem, remedy.strip()) from None


def _declared_contents(device: Device) -> BaseContents:
    """A package counts as there if base.requires gives its exact version or its lowest."""
    base = device.spec.base
    packages = {}
    for name, specifier in base.requires.items():
        if bound := _EXACT_OR_LOWEST.search(specifier):
            packages[name] = bound[1]
    if device.spec.vllm.source == "base":
        packages["vllm"] = device.spec.vllm.version
    return BaseContents(python=base.python, glibc=base.glibc, packages=packages)


def is_at_hand(plan: Plan, site: Site) -> bool:
    """Whether the engine has the base, under its name or at its pin."""
    names = [plan.base_image]
    pin = plan.locker(site).base_pin()
    if pin and pin.digest:
        names.append(name_at_pin(pin))
    with suppress(UnavailableError):
        engine = connect(site)
        images = (engine.local(name, str(plan.platform)) for name in names)
        return any(image.platform == str(plan.platform) for image in images if image)
    return False


def probe_base(engine: Engine, image: Image, device: Device) -> ProbedBase:
    facts = _probe_once(engine, image, device, "probe_base", _without_proxies)
    added = added_variables(image, facts.pop("environment"), device.spec.not_secret)
    probed = ProbedBase(image, BaseContents.model_validate(facts), added)
    if choices.inherits_portable_mode(device):
        signs = _probe_once(engine, image, device, "probe_accelerator", list)
        if signs:
            raise choices.portable_on_accelerator(device, signs)
    if "vllm" in probed.contents.packages:
        choices.refuse_replacing_vllm(device, probed.contents.packages["vllm"])
    misfits = "".join(f"\n  {line}" for line in _misfits(probed.contents, device))
    if misfits:
        raise BuildError(
            f"The base {device.spec.base.dockerfile or image.reference} does not fit {device.name}:{misfits}",
            "Supply the base that the device names, or extend the device and set the keys in brackets.",
        )
    return probed


def _probe_once(engine: Engine, image: Image, device: Device, name: str, kept: Callable[[Any], Any]) -> Any:
    """What is `kept` of the JSON that the script of that name prints in the image. It runs once for each image."""
    base = device.spec.base
    expected = []
    if not device.rehearsal:  # A stand-in has none of the vendor's folders.
        expected = [path for path in (*base.env_scripts, base.venv) if path.startswith("/")]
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
    added = {}
    for name, value in found.items():
        is_new = own.get(name) != value and not _SHELL_OWN.fullmatch(name)
        fits_an_image = name.isidentifier() and "\n" not in value
        is_public = name in not_secret or not is_secret(name, value)
        if is_new and fits_an_image and is_public:
            added[name] = value
    return added


def _run_probe(engine: Engine, image: Image, arguments: list[str]) -> Any:
    output = run_to_end(engine, Launch(image.id, "probe", arguments, "bash", platform=image.platform), 300)
    lines = output.stdout.splitlines()
    absent = [line.removeprefix(_ABSENT) for line in lines if line.startswith(_ABSENT)]
    if absent:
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
    # A proxy in a vendor's .bashrc belongs to the vendor's network, and may contain a password.
    facts["environment"] = {
        name: value for name, value in facts["environment"].items() if not name.lower().endswith("_proxy")
    }
    return facts


def _misfits(contents: BaseContents, device: Device) -> Iterator[str]:
    spec = device.spec
    packages = contents.packages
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
