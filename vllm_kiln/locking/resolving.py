"""Make a lock from its inputs, changing as little of the previous one as possible."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import date, timedelta

from packaging.version import Version

from vllm_kiln.devices.values import package_name
from vllm_kiln.downloads import store
from vllm_kiln.downloads.package_sources import PackageSources, in_parallel
from vllm_kiln.locking import python_files
from vllm_kiln.locking.conda_packages import contents_of, solve_conda
from vllm_kiln.locking.lock_file import BaseContents, Lock, LockedFile, LockInputs
from vllm_kiln.locking.python_versions import Question, resolve_versions
from vllm_kiln.locking.vllm_requirements import source_requirements
from vllm_kiln.platforms import parse_platform
from vllm_kiln.progress import Progress

# Late enough for the fixes that follow a vLLM release, early enough to miss later breakage.
_SETTLING_TIME = timedelta(days=14)
_CONDA_INSTALLER = "micromamba >=2,<3"
_PYTHON_INSTALLER = "uv>=0.13,<0.14"


@dataclass(frozen=True)
class Resolver:
    inputs: LockInputs
    previous: Lock | None
    upgrade: frozenset[str]
    sources: PackageSources
    progress: Progress

    def resolve(self) -> Lock:
        conda_installer, conda, base = self._conda()
        vllm, released_before = self._vllm()
        self.sources.fetch([vllm], self.progress)
        self.progress.activity("resolving Python packages")
        needs = {
            "vllm": source_requirements(store.stored_path(vllm.sha256), vllm.file),
            "python-packages": self.inputs.packages,
        }
        earlier = self.previous or Lock(inputs=self.inputs, base=base)
        python = self._python(needs, base, earlier.python, released_before, self.inputs.local_wheels)
        installed = base.model_copy(update={"packages": {**base.packages, **_versions(python)}})
        build_needs = {"vllm-build-packages": self.inputs.build_packages}
        return Lock(
            inputs=self.inputs,
            released_before=released_before,
            base=base,
            conda_installer=conda_installer,
            conda=conda,
            python_installer=self._python_installer(base),
            python=python,
            vllm_build=self._python(build_needs, installed, earlier.vllm_build, released_before),
            vllm=vllm,
        )

    def _conda(self) -> tuple[LockedFile | None, list[LockedFile], BaseContents]:
        previous, platform = self.previous, parse_platform(self.inputs.platform)
        earlier = previous.conda if previous else []
        upgrades_conda = previous and self.upgrade & {
            "micromamba",
            *previous.base.packages,
            *_versions(earlier),
        }
        if previous and previous.inputs.conda == self.inputs.conda and not upgrades_conda:
            return previous.conda_installer, previous.conda, previous.base
        self.progress.activity("solving conda packages")
        installer = previous.conda_installer if previous and "micromamba" not in self.upgrade else None
        installer = installer or solve_conda([_CONDA_INSTALLER], platform, self.sources)[-1]
        packages = solve_conda(self.inputs.conda, platform, self.sources, earlier, self.upgrade)
        self.sources.fetch(packages, self.progress)
        return installer, packages, contents_of(packages)

    def _vllm(self) -> tuple[LockedFile, date | None]:
        inputs, previous = self.inputs, self.previous
        changed = {"vllm_version", "vllm_source", "released_before"}
        if previous and previous.vllm and not changed.intersection(inputs.differences(previous.inputs)):
            return previous.vllm, previous.released_before
        offer = python_files.source_release(
            python_files.release_files("vllm", inputs.vllm_version, self.sources)
        )
        settled = offer.uploaded.date() + _SETTLING_TIME if offer and offer.uploaded else None
        return python_files.lock_offer(
            "vllm", inputs.vllm_version, offer, self.sources
        ), inputs.released_before or settled

    def _python_installer(self, base: BaseContents) -> LockedFile:
        if self.previous and self.previous.python_installer and "uv" not in self.upgrade:
            return self.previous.python_installer
        return self._python(
            {"installer": [_PYTHON_INSTALLER]}, base.model_copy(update={"packages": {}}), [], None
        )[0]

    def _python(
        self,
        needs: Mapping[str, Sequence[str]],
        base: BaseContents,
        earlier: Sequence[LockedFile],
        released_before: date | None,
        local_wheels: Sequence[LockedFile] = (),
    ) -> list[LockedFile]:
        """Return the files to add to `base`."""
        before = self.previous.inputs if self.previous else self.inputs
        dropped = {wheel.name for wheel in before.local_wheels} | self.upgrade
        kept = {file.name: file for file in earlier if file.name not in dropped}
        exempt = {*map(package_name, self.inputs.packages), *self.upgrade, *base.packages}
        if self.previous and self.previous.released_before == released_before:
            exempt.update(kept)
        preferred = {**base.packages, **_versions(list(kept.values()))}
        question = Question(
            needs, self.inputs, base, preferred, released_before, frozenset(exempt), local_wheels
        )
        local = {wheel.name: wheel for wheel in local_wheels}
        added = [
            (name, version)
            for name, version in resolve_versions(question, self.sources.site).items()
            if name in local or name not in base.packages or Version(base.packages[name]) != Version(version)
        ]
        same_python = self.previous is not None and self.previous.base.python == base.python

        def file_of(release: tuple[str, str]) -> LockedFile:
            name, version = release
            if name in local:
                return local[name]
            if same_python and name in kept and kept[name].version == version:
                return kept[name]
            files = python_files.release_files(name, version, self.sources)
            wheel = python_files.best_wheel(files, base, parse_platform(self.inputs.platform))
            return python_files.lock_offer(
                name, version, wheel or python_files.source_release(files), self.sources
            )

        return list(in_parallel(file_of, sorted(added)))


def _versions(files: Sequence[LockedFile]) -> dict[str, str]:
    return {file.name: file.version for file in files}
