"""Make a lock from its inputs, changing as little of the previous one as possible."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import date, timedelta
from pathlib import Path

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from vllm_kiln._util.platforms import Platform, parse_platform
from vllm_kiln.devices.schema import DEFAULT_OS
from vllm_kiln.devices.values import matches_any, package_name
from vllm_kiln.downloads.indexes import OfferedFile
from vllm_kiln.downloads.packages import Packages, in_parallel
from vllm_kiln.downloads.store import LockedFile
from vllm_kiln.errors import BuildError, UsageError
from vllm_kiln.locking.conda_packages import GLIBC, INSTALLER, Wishes, contents_of, solve_conda
from vllm_kiln.locking.date_limit import date_exceptions
from vllm_kiln.locking.lock_file import BaseContents, Lock, LockedDirect, LockInputs, Stacking, StepInput
from vllm_kiln.locking.namesakes import check_namesakes
from vllm_kiln.locking.python_files import best_file, best_wheel, lock_offer, release_files, source_release
from vllm_kiln.locking.python_versions import resolve_versions
from vllm_kiln.locking.release_needs import (
    ReleaseNeeds,
    release_needs,
    requirements_of_extras,
    requirements_without_cuda,
)
from vllm_kiln.locking.source_reader import SourceReader
from vllm_kiln.locking.version_query import VersionQuery
from vllm_kiln.locking.vllm_source import vllm_requirements

# Late enough for the fixes that follow a vLLM release, early enough to miss later breakage.
_SETTLING_TIME = timedelta(days=14)
_PYTHON_INSTALLER = "uv>=0.13,<0.14"
_USUAL_BASE = BaseContents(python=Wishes.python, glibc=GLIBC, packages={})
_Conda = tuple[LockedFile | None, list[LockedFile], BaseContents]
"""The installer, the packages, and what they hold."""


@dataclass(frozen=True)
class Resolver:
    inputs: LockInputs
    previous: Lock | None
    upgrade: frozenset[str]
    sources: Packages
    vendor_base: BaseContents | None = None
    tree: Path | None = None
    """The local vLLM that the inputs describe, where it is at hand."""
    direct: Sequence[LockedDirect] = ()
    """One for each of the inputs' own."""
    parents: Sequence[Lock] | None = None
    """The locks whose layers may be shared, nearest first. None keeps all packages in one layer."""
    os_image: str = DEFAULT_OS
    """Where a source archive's build backend runs, if it must."""

    def resolve(self) -> Lock:
        vllm, released_before = self._vllm(self.vendor_base)
        release = self._release_needs(vllm)
        kept = (None, [], self.vendor_base) if self.vendor_base else self._previous_conda(release)
        conda_installer, conda, base = kept or self._conda(release)
        if conda and vllm and vllm.file.endswith(".whl"):
            vllm, _ = self._vllm(base)
        needs, as_source = (
            {"python-packages": [*self.inputs.packages, *self._direct_requirements(base)]},
            None,
        )
        if self.inputs.vllm_extras:
            needs["vllm-extras"] = requirements_of_extras(self.inputs, vllm, base, self.sources)
        if vllm:
            self.sources.fetch([vllm])
            path = self.sources.path(vllm.sha256)
            if self.inputs.vllm_source == "sdist" and vllm.file.endswith(".whl"):
                as_source = requirements_without_cuda(path, vllm.version, self.sources)
            # Reading a source archive takes a second, so that is not done twice.
            wanted = (
                vllm_requirements(path, vllm.file).wanted
                if vllm.file.endswith(".whl")
                else release.everywhere
            )
            needs["vllm"] = wanted if as_source is None else as_source
        elif self.inputs.vllm_source == "tree":
            needs["vllm"] = self.inputs.vllm_requirements
        earlier = self.previous or Lock(inputs=self.inputs, base=base)

        def additions_to(base: BaseContents) -> tuple[list[LockedFile], list[LockedFile], set[str]]:
            self.sources.site.progress.activity("resolving Python packages")
            added = [line for line in self.inputs.packages if package_name(line) not in base.packages]
            pins = [*(release.pins_for(added) if conda else []), *self.inputs.constraints]
            question = VersionQuery(needs, self.inputs, base, released_before, direct=self.direct, pins=pins)
            return self._additions(question, earlier)

        python, steps, relied_on = additions_to(base)
        if not kept and (bounds := _bounds_against_replacing(conda, python)):
            conda, base = self._solve(release, conda, base.python, bounds)
            python, steps, relied_on = additions_to(base)
        lock = Lock(
            inputs=self.inputs,
            released_before=released_before,
            base=base,
            conda_installer=conda_installer,
            conda=conda,
            python_installer=self._python_installer(base),
            python=python,
            vllm=vllm,
            vllm_as_source=as_source,
            torch_asked=release.torch(self._platform) if conda and "torch" in base.packages else "",
            steps=steps,
        )
        lock = lock.model_copy(update={"stacking": _stacking(lock, self.parents, self.previous)})
        lock = self._with_build_tools(lock, release, earlier, relied_on)
        self.sources.indexes.check_refusals()
        listed = {*map(package_name, self.inputs.packages), *(step.package for step in self.inputs.steps)}
        new_files = [file for file in lock.index_files if file not in earlier.python_files]
        check_namesakes(new_files, listed, self.sources)
        return lock.model_copy(update={"date_exceptions": date_exceptions(lock, self.sources)})

    def _direct_requirements(self, base: BaseContents) -> Iterator[str]:
        for wanted, file in zip(self.inputs.direct, (direct.file for direct in self.direct), strict=True):
            if file.name == "vllm" or (
                file.name in base.packages and matches_any(file.name, self.inputs.protected)
            ):
                raise UsageError(
                    f"python.packages: {file.file} would replace the image's {file.name}.",
                    "Remove it. vLLM is chosen under [vllm], and python.protected keeps the base's packages.",
                )
            is_wheel, offer = file.file.endswith(".whl"), OfferedFile(file.file, file.version, "")
            if is_wheel and not wanted.marker and not best_wheel([offer], base, self.inputs.platform):
                problem = (
                    f"python.packages: {file.file} is not for Python {base.python} on {self.inputs.platform}."
                )
                raise UsageError(problem, "Name the wheel that is.")
            yield f"{file.name}[{','.join(wanted.extras)}]" + f" ; {wanted.marker}" * bool(wanted.marker)

    def _with_build_tools(
        self, lock: Lock, release: ReleaseNeeds, earlier: Lock, relied_on: set[str]
    ) -> Lock:
        """A build may count only on the lowest layer of packages, since the others may come after it."""
        base, used = lock.base, set(relied_on)
        installed = base.with_packages({**base.packages, **_versions(lock.python_layers[0])})

        def tools(
            asker: str, wanted: Sequence[str], cut_off: date | None, kept: Sequence[LockedFile]
        ) -> list[LockedFile]:
            files, needed = self._answer(VersionQuery({asker: wanted}, self.inputs, installed, cut_off), kept)
            used.update(needed)
            return files

        vllm_build = tools(
            "vllm-build-packages", self._build_packages(release), lock.released_before, earlier.vllm_build
        )
        direct = [
            it.model_copy(
                update={"build": tools("project-build-packages", it.build_requires, None, it.build)}
            )
            if it.build_requires
            else it
            for it in self.direct
        ]
        if self.vendor_base:
            used -= _versions(lock.python).keys()
            base = base.with_packages({name: it for name, it in base.packages.items() if name in used})
        return lock.model_copy(update={"base": base, "vllm_build": vllm_build, "direct": direct})

    def _additions(
        self, question: VersionQuery, earlier: Lock
    ) -> tuple[list[LockedFile], list[LockedFile], set[str]]:
        """Add the steps to the question. Return the dependencies' files, the steps', and all names needed."""
        base, steps = question.base, [step for step in self.inputs.steps if step.package]
        for name in (step.package for step in steps if step.package in base.packages):
            if matches_any(name, self.inputs.protected):
                raise BuildError(
                    f"A step would replace the base's {name} {base.packages[name]}, which python.protected keeps.",
                    "Drop the step, or use a base without that package.",
                )
        alone = {
            step.number: self._without_dependencies(step, base, earlier) for step in steps if step.no_deps
        }
        joining = {step.package: step for step in steps if not step.no_deps}
        # A step installs its package even where the base has that version.
        others = {name: version for name, version in base.packages.items() if name not in joining}
        step_needs = [step.requirement for step in joining.values() if step.requirement]
        question = replace(
            question,
            requirements={**question.requirements, "device-steps": step_needs},
            base=base.with_packages(others),
            local_wheels=[
                *self.inputs.local_wheels,
                *(step.wheel for step in joining.values() if step.wheel),
            ],
            supplied={file.name: file.version for file in alone.values() if file.name not in joining},
        )
        files, needed = self._answer(question, [*earlier.python, *earlier.steps])
        by_name = {file.name: file for file in files}
        for name in joining.keys() - by_name.keys():
            raise _not_installable(name)
        step_files = [alone.get(step.number) or by_name[step.package] for step in steps]
        dependencies = [file for file in files if file.name not in joining]
        return dependencies, step_files, needed - _versions(step_files).keys()

    def _without_dependencies(self, step: StepInput, base: BaseContents, earlier: Lock) -> LockedFile:
        if step.wheel:
            return step.wheel
        needs = {"device-steps": [step.requirement]}
        question = VersionQuery(needs, self.inputs, base.with_packages({}), no_deps=True)
        files, _ = self._answer(question, earlier.steps)
        if not files:
            raise _not_installable(step.package)
        return files[0]

    @property
    def _platform(self) -> Platform:
        return parse_platform(self.inputs.platform)

    def _release_needs(self, vllm: LockedFile | None) -> ReleaseNeeds:
        if self.tree:
            return release_needs(self.tree, str(self.tree))
        if vllm is None:
            return ReleaseNeeds()
        self.sources.fetch([vllm])
        return release_needs(self.sources.path(vllm.sha256), vllm.file)

    def _build_packages(self, release: ReleaseNeeds) -> list[str]:
        """The device's, and the release's own. Where the device names a version, that wins."""
        pinned = {package_name(line) for line in self.inputs.build_packages if Requirement(line).specifier}
        theirs = (line for line in release.to_build if package_name(line) not in pinned)
        return [*self.inputs.build_packages, *theirs]

    def _previous_conda(self, release: ReleaseNeeds) -> _Conda | None:
        previous = self.previous
        if not (previous and previous.conda) or {"conda", "vllm_version"} & {
            *self.inputs.differences(previous.inputs)
        }:
            return None
        asked = {previous.torch_asked, release.torch(self._platform)} - {""}
        from_conda = {"micromamba", *previous.base.packages, *_versions(previous.conda)}
        if len(asked) > 1 or self.upgrade & from_conda:
            return None
        return previous.conda_installer, previous.conda, previous.base

    def _conda(self, release: ReleaseNeeds) -> _Conda:
        previous, in_child = self.previous, self.sources.site.call_in_child
        self.sources.site.progress.activity("solving conda packages")
        installer = previous.conda_installer if previous and "micromamba" not in self.upgrade else None
        installer = installer or in_child(solve_conda, [INSTALLER], self._platform)[-1]
        earlier, python = (previous.conda, previous.base.python) if previous else ([], Wishes.python)
        return installer, *self._solve(release, earlier, python)

    def _solve(
        self, release: ReleaseNeeds, earlier: Sequence[LockedFile], python: str, bounds: tuple[str, ...] = ()
    ) -> tuple[list[LockedFile], BaseContents]:
        wishes = Wishes(release.torch(self._platform), python, release.python, bounds)
        question = self.inputs.conda, self._platform, earlier, self.upgrade, wishes
        packages = self.sources.site.call_in_child(solve_conda, *question)
        if (found := _versions(packages)["python"]) not in SpecifierSet(release.python, prereleases=True):
            raise UsageError(
                f"vLLM {self.inputs.vllm_version} needs Python {release.python}, but base.conda gives {found}.",
                'Write "python" there without a version, and the tool chooses one.',
            )
        self.sources.fetch(packages)
        return packages, contents_of(packages, self.sources)

    def _vllm(self, base: BaseContents | None) -> tuple[LockedFile | None, date | None]:
        """Return vLLM's own file, where it comes from the index, and the date cut-off."""
        inputs, previous = self.inputs, self.previous
        changed = {"vllm_version", "vllm_source", "released_before"}
        if previous and not changed.intersection(inputs.differences(previous.inputs)):
            return previous.vllm, previous.released_before
        from_index = inputs.vllm_source in ("wheel", "sdist")
        try:
            files = release_files("vllm", inputs.vllm_version, self.sources)
        except UsageError:
            if from_index:
                self.sources.indexes.check_refusals()
                raise
            files = []  # A fork may have a version of its own.
        settled = (file.uploaded.date() + _SETTLING_TIME for file in files if file.uploaded)
        released_before = inputs.released_before or min(settled, default=None)
        if not from_index:
            return None, released_before
        wheel = best_wheel(files, base or _USUAL_BASE, inputs.platform)
        if not (wheel or base):  # Until the base is known, any wheel tells what the release needs.
            wheel = next((file for file in files if file.file.endswith(".whl")), None)
        offer = wheel if inputs.vllm_source == "wheel" else source_release(files) or wheel
        return lock_offer("vllm", inputs.vllm_version, offer, self.sources), released_before

    def _python_installer(self, base: BaseContents) -> LockedFile:
        if self.previous and self.previous.python_installer and "uv" not in self.upgrade:
            return self.previous.python_installer
        question = VersionQuery({"installer": [_PYTHON_INSTALLER]}, self.inputs, base.with_packages({}))
        (installer,), _ = self._answer(question, [])
        return installer

    def _answer(
        self, question: VersionQuery, earlier: Sequence[LockedFile]
    ) -> tuple[list[LockedFile], set[str]]:
        """Return the files to add to its base, and the names of all that is needed."""
        base, local = question.base, question.own_files
        before = self.previous.inputs if self.previous else self.inputs
        dropped = {wheel.name for wheel in before.local_wheels} | self.upgrade
        dropped |= {step.package for step in before.steps if step.wheel}
        dropped |= {direct.file.name for direct in self.previous.direct} if self.previous else set()
        kept = {file.name: file for file in earlier if file.name not in dropped}
        exempt = {*map(package_name, self.inputs.packages), *self.upgrade}
        exempt.update(step.package for step in self.inputs.steps if step.package)
        preferred = {**base.packages, **_versions(kept.values())}
        has_same_limit = self.previous and self.previous.released_before == question.released_before
        question = replace(
            question,
            preferred=preferred,
            exempt_from_date=exempt,
            settled=preferred if has_same_limit else base.packages,
            read_source=SourceReader(self.sources, self.os_image).release_metadata,
        )
        versions = resolve_versions(question, self.sources)
        added = [
            (name, version)
            for name, version in versions.items()
            if name not in question.supplied
            if name in local or name not in base.packages or Version(base.packages[name]) != Version(version)
        ]
        same_python = self.previous is not None and self.previous.base.python == base.python

        def file_of(release: tuple[str, str]) -> LockedFile:
            name, version = release
            if name in local:
                return local[name]
            allowed = self.inputs.hashes.get(name) if "python-packages" in question.requirements else None
            file = kept.get(name)
            if not (
                same_python and file and file.version == version and file.sha256 in (allowed or [file.sha256])
            ):
                files = release_files(name, version, self.sources)
                files = [it for it in files if allowed and it.sha256 in allowed] or files
                offer = best_file(files, base, self.inputs.platform)
                file = lock_offer(name, version, offer, self.sources)
            if allowed and file.sha256 not in allowed:
                raise BuildError(
                    f"{file.file} has the hash {file.sha256}, which no --hash in python.requirements allows.",
                    "Check the index. If you trust that file, add its hash to the requirement.",
                )
            return file

        return list(in_parallel(file_of, sorted(added))), set(versions)


def _stacking(lock: Lock, parents: Sequence[Lock] | None, previous: Lock | None) -> Stacking | None:
    """Put what is new above the first lock whose files are all still there."""
    if parents is None:
        return None
    choices = [(it, it.python_layers) for it in parents]
    # A device that stays on an earlier parent keeps the layers that it has.
    choices += [(previous, previous.python_layers[:-1])] if previous and previous.python_layers[1:] else []
    for other, layers in choices:
        shared = {file for layer in layers for file in layer}
        if (other.conda, other.vllm) == (lock.conda, lock.vllm) and shared <= set(lock.python):
            above = [*layers[1:], [file for file in lock.python if file not in shared]]
            return Stacking(
                listed_below=other.stacking.listed_below if other.stacking else sorted(other.inputs.listed),
                above=[[file.name for file in layer] for layer in above if layer],
            )
    return None


def _bounds_against_replacing(conda: Sequence[LockedFile], added: Sequence[LockedFile]) -> tuple[str, ...]:
    """A conda package that a wheel replaces is in the image twice, so ask conda for a version that can stay."""
    wanted, bounds = _versions(added), []
    for file in conda:
        if version := wanted.get(canonicalize_name(file.name)):
            with suppress(InvalidVersion):
                bounds.append(
                    f"{file.name} {'<=' if Version(version) < Version(file.version) else '>='}{version}"
                )
    return tuple(bounds)


def _not_installable(name: str) -> UsageError:
    return UsageError(
        f"steps: {name} is kept out by python.exclude, or by its own marker.",
        "Remove the step, or what keeps it out.",
    )


def _versions(files: Iterable[LockedFile]) -> dict[str, str]:
    return {file.name: file.version for file in files}
