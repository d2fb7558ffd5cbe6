"""The jobs that each device needs, and which devices differ from their last release or from another commit."""

import json
import shutil
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from vllm_kiln._util import paths
from vllm_kiln._util.platforms import Platform, parse_platform
from vllm_kiln.devices.device import Device
from vllm_kiln.devices.reading import site_policy
from vllm_kiln.errors import UnavailableError, UsageError, last_lines
from vllm_kiln.evidence.records import Level, top_level
from vllm_kiln.locking.device_locks import Locker
from vllm_kiln.planning.input_hash import current_input_hash
from vllm_kiln.planning.plan import plan_image
from vllm_kiln.publishing.ordering import last_release
from vllm_kiln.publishing.tags import Tags
from vllm_kiln.registry.repository import Repository
from vllm_kiln.site.site import Site

_HOSTED_RUNNERS = {
    "github": {"amd64": ["ubuntu-24.04"], "arm64": ["ubuntu-24.04-arm"]},
    "gitlab": {"amd64": [], "arm64": ["arm64"]},
}
_OWN_RUNNER = {"github": ["self-hosted"], "gitlab": []}
_RUN = "import sys; sys.path.insert(0, sys.argv.pop(1)); from vllm_kiln.cli.main import run; run()"


@dataclass(frozen=True)
class Build:
    platform: str
    runner: list[str]
    card_runner: list[str]
    inputs: str
    candidate: str


@dataclass(frozen=True)
class Entry:
    """One device. Its platforms are released together, so they are built together."""

    device: str
    level: Level
    runner: list[str]
    builds: list[Build]
    candidates: str
    """The tags to promote, with spaces between them."""
    redistributable: bool
    disk_gb: int = 0
    scan: bool = False
    """Whether a policy is on, so that the jobs need the scanners."""


def matrix_entry(device: Device, service: str, site: Site) -> Entry:
    spec = device.spec
    for notice in device.notices:
        site.progress.note(notice)
    level = top_level(has_accelerator=bool(spec.hardware.name), portable=spec.serve.portable)
    # A base that no registry has is only on the team's own machines.
    own_builder = [] if spec.base.pull else [*_OWN_RUNNER[service], f"{device.name}-builder"]
    own_card = [*_OWN_RUNNER[service], device.name]
    if len(spec.publish.platforms) > 1:
        own_card.append("{arch}")
    card_runner = (spec.ci.card_runner or own_card) if level == "device" else []
    builds = []
    for platform in map(parse_platform, dict.fromkeys(spec.publish.platforms) or ["linux/amd64"]):
        plan = plan_image(Locker(device, platform, site).with_local_source(), platform)
        inputs = current_input_hash(plan.inputs, site)
        runner = spec.ci.runner or own_builder or _HOSTED_RUNNERS[service][platform.architecture]
        tag = Tags(device.name, plan.device.labelled_vllm).candidate(str(platform), inputs)
        builds.append(
            Build(str(platform), _labels(runner, platform), _labels(card_runner, platform), inputs, tag)
        )
    candidates = " ".join(build.candidate for build in builds)
    disk_gb = int(spec.ci.disk.removesuffix("GB"))
    return Entry(
        device=device.name,
        level=level,
        runner=builds[0].runner,
        builds=builds,
        candidates=candidates,
        redistributable=spec.publish.redistributable,
        disk_gb=disk_gb,
        scan=spec.scan.is_on or site_policy(site.settings).is_on,
    )


def _labels(labels: Sequence[str], platform: Platform) -> list[str]:
    return [label.replace("{arch}", platform.architecture) for label in labels]


def is_released(
    device: Device, entry: Entry, repository: Repository, tags: Sequence[str], site: Site
) -> bool:
    """Whether the device's last release was built from today's inputs. A candidate does not count."""
    device = Locker(device, parse_platform(entry.builds[0].platform), site).with_local_source()
    release = last_release(repository, Tags(device.name, device.labelled_vllm), tags)
    wanted = {(build.platform, build.inputs) for build in entry.builds}
    return release is not None and wanted <= release.inputs


def hashes_at(reference: str, images: Sequence[Path], site: Site) -> set[str]:
    """Where the tool itself is in the repository, that commit's tool does the hashing: its code is an input too."""
    if not reference.strip("0"):  # What CI services give as the commit before a new branch.
        return set()
    images = [folder.resolve() for folder in images]
    checkout = [] if paths.INSTALLED else [paths.DATA]
    top = _repository([*images, *checkout, Path.cwd()], site)
    with site.cache.scratch() as scratch:
        tree = _check_out(top, reference, scratch, site)

        def at_commit(path: Path) -> Path:
            return tree / path.relative_to(top) if path.is_relative_to(top) else path

        tool = at_commit(paths.PACKAGE) if not paths.INSTALLED else paths.PACKAGE
        # Always some folder, or today's kiln.toml would name today's devices.
        empty = scratch / "empty"
        empty.mkdir()
        folders = [f"--images={folder}" for folder in (empty, *map(at_commit, images)) if folder.is_dir()]
        command = [sys.executable, "-I", "-c", _RUN, str(tool.parent), "matrix", *folders]
        result = subprocess.run(command, capture_output=True, text=True, env=site.environment, check=False)
    if result.returncode:
        site.progress.note(
            f"The devices at {reference} cannot be read, so all count as changed:\n{last_lines(result.stderr, 3)}"
        )
        return set()
    return {build["inputs"] for entry in json.loads(result.stdout)["include"] for build in entry["builds"]}


def _repository(folders: Sequence[Path], site: Site) -> Path:
    if not shutil.which("git"):
        raise UnavailableError("--since needs git, which is not on PATH.", "Install git.")
    for folder in folders:
        exit_code, output = site.run(["git", "rev-parse", "--show-toplevel"], folder)
        if exit_code == 0:
            return Path(output.strip()).resolve()
    raise UsageError("--since needs the devices in a git repository.", "Run it in a clone, or leave it out.")


def _check_out(top: Path, reference: str, folder: Path, site: Site) -> Path:
    """Through an index of its own, so that the user's repository does not change."""
    for words in (
        ["read-tree", "--end-of-options", reference],
        ["checkout-index", "--all", f"--prefix={folder}/tree/"],
    ):
        exit_code, output = site.run(["git", *words], top, GIT_INDEX_FILE=str(folder / "index"))
        if exit_code:
            raise UsageError(
                f"--since {reference} cannot be read in {top}:\n{last_lines(output, 2)}",
                "Name a commit that this clone has. A shallow clone needs `git fetch --unshallow` first.",
            )
    return folder / "tree"
