"""Solve the base's conda packages, and read which Python distributions they contain."""

import asyncio
import base64
import re
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import product

import rattler
import requests
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import Version
from rattler.exceptions import GatewayError, InvalidMatchSpecError, SolverError
from rattler.networking import AddHeadersMiddleware

from vllm_kiln._util.platforms import Platform
from vllm_kiln.devices.values import CONDA_TORCH, conda_name
from vllm_kiln.downloads.packages import Packages
from vllm_kiln.downloads.store import LockedFile, Store
from vllm_kiln.errors import UsageError
from vllm_kiln.locking.lock_file import BaseContents
from vllm_kiln.site.site import Site

# Debian 12's, so that `base.os_image` may name it or anything newer.
GLIBC = "2.36"
INSTALLER = "micromamba >=2,<3"
_VIRTUAL_PACKAGES = {"__glibc": GLIBC, "__linux": "4.18", "__unix": "0"}
# What vLLM's own images run, so its dependencies are the most likely to have wheels for it.
_USUAL_PYTHON = "3.12"
_METADATA_FOLDER = re.compile(r"site-packages/([^/-]+)-([^/-]+?)(-py[\d.]+)?\.(dist|egg)-info(/|$)")


@dataclass(frozen=True)
class CondaPreferences:
    """The versions to prefer among those that the specs allow. A preference never overrules a spec."""

    torch: str = ""
    """The nearest version that can be solved is taken."""
    python: str = _USUAL_PYTHON
    allowed_pythons: str = ""
    bounds: tuple[str, ...] = ()
    """Further limits on versions. Each is applied if there is still a solution with it."""


def solve_conda(
    site: Site,
    specs: Sequence[str],
    platform: Platform,
    previous: Sequence[LockedFile] = (),
    upgrade: Collection[str] = (),
    preferences: CondaPreferences | None = None,
) -> list[LockedFile]:
    """Return the packages in the order of installation, keeping the previous ones where they still fit."""
    sources = Packages(site)
    kept = {file.file.partition("/")[2] for file in previous if canonicalize_name(file.name) not in upgrade}
    try:
        names = [file.name for file in previous]
        solver = _Solver(specs, platform, sources)
        records = asyncio.run(_solve(solver, names, kept, preferences or CondaPreferences()))
    except InvalidMatchSpecError as error:
        raise UsageError(f"base.conda: {error}") from None
    except (SolverError, GatewayError) as error:
        # rattler words a dead channel like a missing package; a plain request tells them apart.
        with sources.get(f"{sources.conda_channel}/noarch/repodata.json"):
            pass
        raise UsageError(
            f"base.conda cannot be solved for {platform}:\n{error}",
            "Choose versions that the conda channel has for that platform.",
        ) from None
    return [
        LockedFile(
            name=record.name.normalized,
            version=str(record.version),
            file=f"{record.subdir}/{record.file_name}",
            sha256=(record.sha256 or b"").hex(),
        )
        for record in records
    ]


class _Solver:
    """Solves one list of specs against the site's channel."""

    def __init__(self, specs: Sequence[str], platform: Platform, sources: Packages) -> None:
        self._specs = specs
        # The password travels as a header, because rattler writes the channel's address into its cache.
        user, password = requests.utils.get_auth_from_url(sources.conda_channel)
        login = base64.b64encode(f"{user}:{password}".encode()).decode()
        headers = {"Authorization": f"Basic {login}"} if user else None
        client = rattler.Client([AddHeadersMiddleware(lambda host, path: headers)])
        self._gateway = rattler.Gateway(cache_dir=sources.site.cache.folder("conda-repodata"), client=client)
        self._channels = [requests.utils.urldefragauth(sources.conda_channel)]
        self._subdirs = [rattler.Subdir(platform.conda_subdir), rattler.Subdir("noarch")]
        self._locked: list[rattler.RepoDataRecord] = []

    async def keep(self, names: list[str], files: set[str]) -> None:
        """From now on, prefer these files of these packages."""
        self._locked = [record for record in await self._records(names) if record.file_name in files]

    async def offered(self, name: str) -> set[str]:
        """The final releases of a package that the specs allow. There is none if the specs do not name it."""
        wanted = [spec for spec in self._specs if conda_name(spec) == name]
        if not wanted:
            return set()
        versions = [str(record.version) for record in await self._records(wanted)]
        return {version for version in versions if re.fullmatch(r"\d+\.\d+\.\d+", version)}

    async def solve(self, constraints: list[str]) -> list[rattler.RepoDataRecord]:
        return await rattler.solve(
            self._channels,
            self._specs,
            gateway=self._gateway,
            platforms=self._subdirs,
            locked_packages=self._locked,
            constraints=constraints,
            virtual_packages=[
                rattler.GenericVirtualPackage(
                    rattler.PackageName(name), rattler.Version(version), rattler.BuildString("0")
                )
                for name, version in _VIRTUAL_PACKAGES.items()
            ],
        )

    async def _records(self, specs: list[str]) -> list[rattler.RepoDataRecord]:
        groups = await self._gateway.query(self._channels, self._subdirs, specs, recursive=False)
        return [record for group in groups for record in group]


async def _solve(
    solver: _Solver, previous_names: list[str], kept_files: set[str], preferences: CondaPreferences
) -> list[rattler.RepoDataRecord]:
    if kept_files:
        await solver.keep(previous_names, kept_files)
    # First without the preferences: specs that cannot be solved then fail once, in their own words.
    records = await solver.solve([])
    applied: list[str] = []
    for pins in await _torch_and_python_pins(solver, preferences):
        with suppress(SolverError):
            records = await solver.solve(pins)
            applied = pins
            break
    for bound in preferences.bounds:
        with suppress(SolverError):
            records = await solver.solve([*applied, bound])
            applied.append(bound)
    by_name = {record.name.normalized: record for record in records}
    in_order = rattler.PackageRecord.sort_topologically(list(records))
    return [by_name[record.name.normalized] for record in in_order]


async def _torch_and_python_pins(solver: _Solver, preferences: CondaPreferences) -> list[list[str]]:
    """The combinations to try, best first. The version of PyTorch matters more than that of Python."""
    torch_pins = []
    if preferences.torch:
        torches = _nearest_first(await solver.offered(CONDA_TORCH), preferences.torch)
        torch_pins = [f"{CONDA_TORCH} =={version}" for version in torches]
    allowed = SpecifierSet(preferences.allowed_pythons).filter(await solver.offered("python"))
    minor_versions = {version.rpartition(".")[0] for version in allowed}
    python_pins = [f"python {version}.*" for version in _nearest_first(minor_versions, preferences.python)]
    if torch_pins and python_pins:
        return [[torch, python] for torch, python in product(torch_pins, python_pins)]
    return [[pin] for pin in torch_pins + python_pins]


def _nearest_first(versions: Iterable[str], wanted: str) -> list[str]:
    """By the distance between minor versions. Of two that are equally near, the newer goes first."""
    target = Version(wanted)

    def distance(text: str) -> tuple[int, int, bool]:
        version = Version(text)
        return abs(version.major - target.major), abs(version.minor - target.minor), version != target

    return sorted(sorted(versions, key=Version, reverse=True), key=distance)


def contents_of(packages: Sequence[LockedFile], store: Store) -> BaseContents:
    """Conda's names are not PyPI's (`pytorch` contains `torch`), so read them from the downloaded files."""
    distributions = {}
    for package in packages:
        for path in store.conda_paths(package):
            found = _METADATA_FOLDER.search(path)
            if found and path.count("site-packages") == 1:
                distributions[str(canonicalize_name(found[1]))] = found[2]
    python = next(package.version for package in packages if package.name == "python")
    return BaseContents(python=python, glibc=GLIBC, packages=dict(sorted(distributions.items())))
