"""Find somebody else's base image, and probe what it holds."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import docker
from packaging.specifiers import SpecifierSet
from packaging.version import InvalidVersion, Version

from vllm_kiln.devices.catalog import Device
from vllm_kiln.devices.schema import Base
from vllm_kiln.engine.client import Image, find_image
from vllm_kiln.engine.containers import Deadline, Launch, run_to_end
from vllm_kiln.engine.pulling import local_image, pull_image
from vllm_kiln.errors import BuildError, UnavailableError, UsageError, last_lines
from vllm_kiln.files import value_sha256, write_atomically
from vllm_kiln.locking.lock_file import BaseContents
from vllm_kiln.paths import IN_IMAGE_SCRIPTS, cache_folder
from vllm_kiln.platforms import Platform
from vllm_kiln.progress import Progress
from vllm_kiln.redaction import SECRET_NAME
from vllm_kiln.rendering.base_environment import RUN_BASE_PYTHON, base_environment_script
from vllm_kiln.site.settings import Site

ARCHIVE_SUFFIXES = (".tar", ".tar.gz", ".tgz", ".tar.xz", ".tar.bz2")
_OLDEST_PYTHON = Version("3.10")
_SHELL_OWN = {
    "_",
    "HOME",
    "HOSTNAME",
    "LC_CTYPE",
    "LESSCLOSE",
    "LESSOPEN",
    "LS_COLORS",
    "OLDPWD",
    "PS1",
    "PWD",
    "SHLVL",
}
_ABSENT = "kiln-absent: "


class MissingBaseError(UnavailableError):
    """The base is neither on the engine nor to be pulled."""


@dataclass(frozen=True)
class ProbedBase:
    image: Image
    contents: BaseContents
    environment: Mapping[str, str]
    """What its scripts and venv add to the image's own variables."""


def find_base(
    client: docker.DockerClient,
    base: Base,
    reference: str,
    platform: Platform,
    site: Site,
    progress: Progress,
) -> Image:
    if reference.endswith(ARCHIVE_SUFFIXES) or os.path.isfile(reference):
        image = _load_archive(client, Path(reference).expanduser(), progress)
    elif found := local_image(client, reference, site):
        image = found
        if found.id.removeprefix("sha256:").startswith(reference.removeprefix("sha256:")):
            # BuildKit takes no id in FROM.
            client.api.tag(found.id, "vllm-kiln/loaded", found.id[7:19])
            image = replace(found, reference=f"vllm-kiln/loaded:{found.id[7:19]}")
    elif not base.pull:
        raise MissingBaseError(f"{reference} is not on this engine, and no registry has it.")
    else:
        try:
            image = pull_image(client, reference, str(platform), site, progress)
        except UnavailableError as error:
            raise MissingBaseError(error.problem, error.remedy) from None
    if image.platform != str(platform):
        raise BuildError(
            f"The base {reference} is for {image.platform}, but the image is to be for {platform}.",
            f"Supply a base for {platform} with --base-image, or give --platform {image.platform}.",
        )
    return image


def _load_archive(client: docker.DockerClient, path: Path, progress: Progress) -> Image:
    if not path.is_file():
        raise UnavailableError(
            f"--base-image {path}: there is no such file.", "Give the file that the vendor sent."
        )
    status = path.stat()
    # The tag remembers the file, so that its gigabytes are read once.
    version = value_sha256([str(path.resolve()), status.st_size, status.st_mtime_ns])[:12]
    if image := find_image(client, f"vllm-kiln/loaded:{version}"):
        return image
    with progress.step(f"Load {path.name}", "base"), path.open("rb") as archive:
        events = list(client.api.load_image(archive) or ())
        lines = [
            event["stream"].strip() for event in events if event.get("stream", "").startswith("Loaded image")
        ]
        loaded = {image.id for line in lines if (image := find_image(client, line.split()[-1]))}
        if len(loaded) != 1:
            reason = next(
                (event["error"] for event in events if "error" in event), f"it holds {len(loaded)} images"
            )
            raise UsageError(
                f"{path} cannot be the base: {reason}.",
                "Give a file that `docker save` wrote for one image, or `docker load` it and give an image's name.",
            )
        client.api.tag(loaded.pop(), "vllm-kiln/loaded", version)
    return _load_archive(client, path, progress)


def probe_base(client: docker.DockerClient, image: Image, device: Device, progress: Progress) -> ProbedBase:
    base = device.spec.base
    # A stand-in has none of the vendor's folders.
    expected = [] if device.rehearsal else [*base.env_scripts, *filter(None, [base.venv])]
    script = f'for path in "${{@:3}}"; do [ -e "$path" ] || echo "{_ABSENT}$path"; done\n'
    script += f'{base_environment_script(base)}set -- "$1" "$2"\n{RUN_BASE_PYTHON}'
    # Interactive, because vendors set variables in a .bashrc that returns early otherwise.
    arguments = [
        "-ic",
        script,
        "probe",
        "-c",
        (IN_IMAGE_SCRIPTS / "probe_base.py").read_text(),
        *expected,
    ]
    stored = cache_folder("probes") / f"{value_sha256([image.id, arguments])}.json"
    if not stored.exists():
        with progress.step(f"Probe {image.reference}", "base"):
            write_atomically(stored, _run_probe(client, image, arguments))
    facts = json.loads(stored.read_text())
    own = dict(entry.split("=", 1) for entry in client.api.inspect_image(image.id)["Config"].get("Env") or ())
    added = {
        name: value
        for name, value in facts.pop("environment").items()
        if own.get(name) != value and name.isidentifier() and "\n" not in value
        if name not in _SHELL_OWN and not SECRET_NAME.search(name)
    }
    probed = ProbedBase(image, BaseContents.model_validate(facts), added)
    if misfits := list(_misfits(probed.contents, device)):
        raise BuildError(
            f"The base {image.reference} does not fit {device.name}:\n"
            + "\n".join(f"  {line}" for line in misfits),
            "Supply the base that the device names, or extend the device and set the keys in brackets.",
        )
    return probed


def _run_probe(client: docker.DockerClient, image: Image, arguments: list[str]) -> str:
    output = run_to_end(client, Launch(image.id, "probe", arguments, entrypoint="bash"), Deadline(300))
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
    facts = json.loads(lines[-1])
    # A proxy in a vendor's .bashrc belongs to the vendor's network, and may hold a password.
    facts["environment"] = {n: v for n, v in facts["environment"].items() if not n.lower().endswith("_proxy")}
    return json.dumps(facts)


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
