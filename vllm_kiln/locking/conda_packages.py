"""Solve the base's conda packages, and read which Python distributions they hold."""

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
class Wishes:
    """They choose among what the specs allow, and never overrule a spec."""

    torch: str = ""
    """The nearest version that can be solved is taken."""
    python: str = _USUAL_PYTHON
    allowed_pythons: str = ""
    bounds: tuple[str, ...] = ()
    """Each holds if it can be solved."""


def solve_conda(
    site: Site,
    specs: Sequence[str],
    platform: Platform,
    previous: Sequence[LockedFile] = (),
    upgrade: Collection[str] = (),
    wishes: Wishes | None = None,
) -> list[LockedFile]:
    """Return the packages in the order of installation, keeping the previous ones where they still fit."""
    sources = Packages(site)
    kept = {file.file.partition("/")[2] for file in previous if canonicalize_name(file.name) not in upgrade}
    try:
        names = [file.name for file in previous]
        records = asyncio.run(_solve(specs, platform, sources, names, kept, wishes or Wishes()))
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


async def _solve(
    specs: Sequence[str],
    platform: Platform,
    sources: Packages,
    previous: list[str],
    kept: set[str],
    wishes: Wishes,
) -> list[rattler.RepoDataRecord]:
    # The password travels as a header, because rattler writes the channel's address into its cache.
    user, password = requests.utils.get_auth_from_url(sources.conda_channel)
    login = {"Authorization": f"Basic {base64.b64encode(f'{user}:{password}'.encode()).decode()}"}
    client = rattler.Client([AddHeadersMiddleware(lambda host, path: login if user else None)])
    gateway = rattler.Gateway(cache_dir=sources.site.cache.folder("conda-repodata"), client=client)
    channels = [requests.utils.urldefragauth(sources.conda_channel)]
    subdirs = [rattler.Subdir(platform.conda_subdir), rattler.Subdir("noarch")]
    known = await gateway.query(channels, subdirs, previous, recursive=False) if kept else []

    async def solve(constraints: Iterable[str]) -> list[rattler.RepoDataRecord]:
        return await rattler.solve(
            channels,
            specs,
            gateway=gateway,
            platforms=subdirs,
            locked_packages=[record for group in known for record in group if record.file_name in kept],
            constraints=list(filter(None, constraints)),
            virtual_packages=[
                rattler.GenericVirtualPackage(
                    rattler.PackageName(name), rattler.Version(version), rattler.BuildString("0")
                )
                for name, version in _VIRTUAL_PACKAGES.items()
            ],
        )

    async def offered(name: str) -> set[str]:
        wanted = [spec for spec in specs if conda_name(spec) == name]
        groups = await gateway.query(channels, subdirs, wanted, recursive=False) if wanted else []
        versions = (str(record.version) for group in groups for record in group)
        return {version for version in versions if re.fullmatch(r"\d+\.\d+\.\d+", version)}

    # First without the wishes: specs that cannot be solved then fail once, in their own words.
    records, met = await solve([]), list[str]()
    torches = _nearest_first(await offered(CONDA_TORCH), wishes.torch) if wishes.torch else []
    allowed = SpecifierSet(wishes.allowed_pythons).filter(await offered("python"))
    pythons = _nearest_first({version.rpartition(".")[0] for version in allowed}, wishes.python)
    for pair in product(
        [f"{CONDA_TORCH} =={it}" for it in torches] or [""], [f"python {it}.*" for it in pythons] or [""]
    ):
        with suppress(SolverError):
            records, met = await solve(pair) if any(pair) else records, list(pair)
            break
    for bound in wishes.bounds:
        with suppress(SolverError):
            records, met = await solve([*met, bound]), [*met, bound]
    by_name = {record.name.normalized: record for record in records}
    in_order = rattler.PackageRecord.sort_topologically(list(records))
    return [by_name[record.name.normalized] for record in in_order]


def _nearest_first(versions: Iterable[str], wanted: str) -> list[str]:
    """By the distance between minor versions. Of two that are equally near, the newer goes first."""
    target = Version(wanted)

    def distance(text: str) -> tuple[int, int, bool]:
        version = Version(text)
        return abs(version.major - target.major), abs(version.minor - target.minor), version != target

    return sorted(sorted(versions, key=Version, reverse=True), key=distance)


def contents_of(packages: Sequence[LockedFile], store: Store) -> BaseContents:
    """Conda's names are not PyPI's (`pytorch` holds `torch`), so read them from the downloaded files."""
    distributions = {}
    for package in packages:
        for path in store.conda_paths(package):
            if path.count("site-packages") == 1 and (found := _METADATA_FOLDER.search(path)):
                distributions[str(canonicalize_name(found[1]))] = found[2]
    python = next(package.version for package in packages if package.name == "python")
    return BaseContents(python=python, glibc=GLIBC, packages=dict(sorted(distributions.items())))
