"""Make a lock from its inputs, changing as little of the previous one as possible."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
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
from vllm_kiln.locking.conda_packages import GLIBC, INSTALLER, CondaPreferences, contents_of, solve_conda
from vllm_kiln.locking.date_limit import date_exceptions
from vllm_kiln.locking.lock_file import (
    BaseContents,
    Lock,
    LockedDirect,
    LockInputs,
    Stacking,
    StepInput,
    TreeOnWheel,
)
from vllm_kiln.locking.name_clashes import check_name_clashes
from vllm_kiln.locking.python_files import best_file, best_wheel, lock_offer, release_files, source_release
from vllm_kiln.locking.python_versions import resolve_versions
from vllm_kiln.locking.release_needs import (
    ReleaseNeeds,
    release_needs,
    requirements_of_extras,
    requirements_without_cuda,
)
from vllm_kiln.locking.source_reader import SourceReader
from vllm_kiln.locking.tree_on_wheel import fit_tree
from vllm_kiln.locking.version_query import VersionQuery
from vllm_kiln.locking.vllm_commit import build_date, lock_commit_wheel
from vllm_kiln.locking.vllm_source import vllm_requirements

# Late enough for the fixes that follow a vLLM release, early enough to miss later breakage.
_SETTLING_TIME = timedelta(days=14)
_PYTHON_INSTALLER = "uv>=0.13,<0.14"
_USUAL_BASE = BaseContents(python=CondaPreferences.python, glibc=GLIBC, packages={})


@dataclass(frozen=True)
class _Base:
    """What the Python packages are added to. A vendor's base has no conda packages."""

    contents: BaseContents
    conda: list[LockedFile] = field(default_factory=list)
    conda_installer: LockedFile | None = None


@dataclass(frozen=True)
class _Additions:
    """The files to install on a base."""

    python: list[LockedFile]
    steps: list[LockedFile]
    relied_on: set[str]
    """The names of all packages that are needed, those that the base has included."""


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
    """One for each entry of `inputs.direct`."""
    parents: Sequence[Lock] | None = None
    """The locks whose layers may be shared, nearest first. None keeps all packages in one layer."""
    os_image: str = DEFAULT_OS
    """Where a source archive's build backend runs, if it must."""

    def resolve(self) -> Lock:
        vllm, released_before = self._vllm(self.vendor_base)
        release = self._release_needs(vllm)
        kept_base = _Base(self.vendor_base) if self.vendor_base else self._previous_base(release)
        base = kept_base or self._solve_new_base(release)
        if base.conda and vllm and vllm.file.endswith(".whl"):
            vllm, _ = self._vllm(base.contents)  # The right wheel depends on the base's Python.
        tree = self._tree_on(vllm)
        needs, as_source = self._requirements(vllm, release, base.contents)
        if tree and tree.requirements is not None:
            needs["vllm"] = tree.requirements
        earlier = self.previous or Lock(inputs=self.inputs, base=base.contents)

        additions = self._additions(self._query(needs, base, release, released_before), earlier)
        bounds = () if kept_base else _bounds_against_replacing(base.conda, additions.python)
        if bounds:
            conda, contents = self._solve_conda(release, base.conda, base.contents.python, bounds)
            base = replace(base, contents=contents, conda=conda)
            additions = self._additions(self._query(needs, base, release, released_before), earlier)

        has_conda_torch = bool(base.conda) and "torch" in base.contents.packages
        lock = Lock(
            inputs=self.inputs,
            released_before=released_before,
            base=base.contents,
            conda_installer=base.conda_installer,
            conda=base.conda,
            python_installer=self._python_installer(base.contents),
            python=additions.python,
            vllm=vllm,
            vllm_tree=tree,
            vllm_as_source=as_source,
            torch_asked=release.torch(self._platform) if has_conda_torch else "",
            steps=additions.steps,
        )
        lock = lock.model_copy(update={"stacking": _stacking(lock, self.parents, self.previous)})
        lock = self._with_build_tools(lock, release, earlier, additions.relied_on)
        self._check_origins(lock, earlier)
        return lock.model_copy(update={"date_exceptions": date_exceptions(lock, self.sources)})

    def _requirements(
        self, vllm: LockedFile | None, release: ReleaseNeeds, base: BaseContents
    ) -> tuple[dict[str, list[str]], list[str] | None]:
        """Return the requirements by their asker, and the lock's `vllm_as_source`."""
        needs = {"python-packages": [*self.inputs.packages, *self._direct_requirements(base)]}
        if self.inputs.vllm_extras:
            needs["vllm-extras"] = requirements_of_extras(self.inputs, vllm, base, self.sources)
        if vllm is None:
            if self.inputs.vllm_source == "tree":
                needs["vllm"] = self.inputs.vllm_requirements
            return needs, None
        self.sources.fetch([vllm])
        path = self.sources.path(vllm.sha256)
        as_source = None
        if not vllm.file.endswith(".whl"):
            needs["vllm"] = release.everywhere
        elif (
            self.inputs.vllm_source == "sdist"
        ):  # This release has no source archive, so its wheel stands in.
            as_source = requirements_without_cuda(path, vllm.version, self.sources)
            needs["vllm"] = as_source
        else:
            needs["vllm"] = vllm_requirements(path, vllm.file).wanted
        return needs, as_source

    def _tree_on(self, wheel: LockedFile | None) -> TreeOnWheel | None:
        if not (self.inputs.has_tree_on_wheel and self.tree and wheel):
            return None
        self.sources.fetch([wheel])
        return fit_tree(self.tree, wheel, self.inputs, self.sources)

    def _query(
        self, needs: dict[str, list[str]], base: _Base, release: ReleaseNeeds, released_before: date | None
    ) -> VersionQuery:
        added = [line for line in self.inputs.packages if package_name(line) not in base.contents.packages]
        release_pins = release.pins_for(added) if base.conda else []
        pins = [*release_pins, *self.inputs.constraints]
        return VersionQuery(needs, self.inputs, base.contents, released_before, direct=self.direct, pins=pins)

    def _check_origins(self, lock: Lock, earlier: Lock) -> None:
        """Stop if a file may have come from another index than the user means."""
        self.sources.indexes.check_refusals()
        listed = {*map(package_name, self.inputs.packages), *(step.package for step in self.inputs.steps)}
        new_files = [file for file in lock.index_files if file not in earlier.python_files]
        check_name_clashes(new_files, listed, self.sources)

    def _direct_requirements(self, base: BaseContents) -> Iterator[str]:
        for wanted, direct in zip(self.inputs.direct, self.direct, strict=True):
            file = direct.file
            is_protected = file.name in base.packages and matches_any(file.name, self.inputs.protected)
            if file.name == "vllm" or is_protected:
                raise UsageError(
                    f"python.packages: {file.file} would replace the image's {file.name}.",
                    "Remove it. vLLM is chosen under [vllm], and python.protected keeps the base's packages.",
                )
            is_wheel = file.file.endswith(".whl")
            offer = OfferedFile(file.file, file.version, "")
            if is_wheel and not wanted.marker and not best_wheel([offer], base, self.inputs.platform):
                problem = (
                    f"python.packages: {file.file} is not for Python {base.python} on {self.inputs.platform}."
                )
                raise UsageError(problem, "Name the wheel that is.")
            requirement = f"{file.name}[{','.join(wanted.extras)}]"
            yield f"{requirement} ; {wanted.marker}" if wanted.marker else requirement

    def _with_build_tools(
        self, lock: Lock, release: ReleaseNeeds, earlier: Lock, relied_on: set[str]
    ) -> Lock:
        """A build may count only on the lowest layer of packages, since the others may come after it."""
        base = lock.base
        used = set(relied_on)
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
        direct = []
        for project in self.direct:
            if project.build_requires:
                build = tools("project-build-packages", project.build_requires, None, project.build)
                project = project.model_copy(update={"build": build})
            direct.append(project)
        if self.vendor_base:
            used -= _versions(lock.python).keys()
            base = base.with_packages(
                {name: version for name, version in base.packages.items() if name in used}
            )
        return lock.model_copy(update={"base": base, "vllm_build": vllm_build, "direct": direct})

    def _additions(self, question: VersionQuery, earlier: Lock) -> _Additions:
        """Resolve the question together with the packages of the device's steps."""
        self.sources.site.progress.activity("resolving Python packages")
        base = question.base
        steps = [step for step in self.inputs.steps if step.package]
        for step in steps:
            name = step.package
            if name in base.packages and matches_any(name, self.inputs.protected):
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
        left_out = joining.keys() - by_name.keys()
        if left_out:
            raise _not_installable(min(left_out))
        step_files = [alone.get(step.number) or by_name[step.package] for step in steps]
        dependencies = [file for file in files if file.name not in joining]
        return _Additions(dependencies, step_files, needed - _versions(step_files).keys())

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
        if self.tree and not self.inputs.has_tree_on_wheel:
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

    def _previous_base(self, release: ReleaseNeeds) -> _Base | None:
        """The previous lock's conda packages, unless they have to be solved again."""
        previous = self.previous
        if not previous or not previous.conda:
            return None
        if {"conda", "vllm_version"}.intersection(self.inputs.differences(previous.inputs)):
            return None
        torches_asked = {previous.torch_asked, release.torch(self._platform)} - {""}
        from_conda = {"micromamba", *previous.base.packages, *_versions(previous.conda)}
        if len(torches_asked) > 1 or self.upgrade & from_conda:
            return None
        return _Base(previous.base, previous.conda, previous.conda_installer)

    def _solve_new_base(self, release: ReleaseNeeds) -> _Base:
        previous = self.previous
        site = self.sources.site
        site.progress.activity("solving conda packages")
        if previous and previous.conda_installer and "micromamba" not in self.upgrade:
            installer = previous.conda_installer
        else:
            installer = site.call_in_child(solve_conda, [INSTALLER], self._platform)[-1]
        if previous:
            conda, contents = self._solve_conda(release, previous.conda, previous.base.python)
        else:
            conda, contents = self._solve_conda(release, [], CondaPreferences.python)
        return _Base(contents, conda, installer)

    def _solve_conda(
        self, release: ReleaseNeeds, earlier: Sequence[LockedFile], python: str, bounds: tuple[str, ...] = ()
    ) -> tuple[list[LockedFile], BaseContents]:
        preferences = CondaPreferences(release.torch(self._platform), python, release.python, bounds)
        packages = self.sources.site.call_in_child(
            solve_conda, self.inputs.conda, self._platform, earlier, self.upgrade, preferences
        )
        found = _versions(packages)["python"]
        if found not in SpecifierSet(release.python, prereleases=True):
            raise UsageError(
                f"vLLM {self.inputs.vllm_version} needs Python {release.python}, but base.conda gives {found}.",
                'Write "python" there without a version, and the tool chooses one.',
            )
        self.sources.fetch(packages)
        return packages, contents_of(packages, self.sources)

    def _vllm(self, base: BaseContents | None) -> tuple[LockedFile | None, date | None]:
        """Return vLLM's own file, where it comes from the index, and the date cut-off."""
        inputs = self.inputs
        previous = self.previous
        changed = {"vllm_version", "vllm_commit", "vllm_source", "released_before"}
        takes_wheel = inputs.vllm_source == "wheel" or inputs.has_tree_on_wheel
        from_index = takes_wheel or inputs.vllm_source == "sdist"
        is_same = previous and not changed.intersection(inputs.differences(previous.inputs))
        if previous and is_same and from_index == bool(previous.vllm):
            return previous.vllm, previous.released_before
        if inputs.vllm_commit and from_index:
            return self._wheel_of_commit(base)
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
        offer = wheel if takes_wheel else source_release(files) or wheel
        return lock_offer("vllm", inputs.vllm_version, offer, self.sources), released_before

    def _wheel_of_commit(self, base: BaseContents | None) -> tuple[LockedFile, date | None]:
        inputs = self.inputs
        wheel = lock_commit_wheel(inputs.vllm_commit, base, inputs.platform, self.sources)
        built = build_date(self.sources.path(wheel.sha256))
        settled = built + _SETTLING_TIME if built else None
        return wheel, inputs.released_before or settled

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
        base = question.base
        kept = self._kept_files(earlier)
        exempt = {*map(package_name, self.inputs.packages), *self.upgrade}
        exempt.update(step.package for step in self.inputs.steps if step.package)
        preferred = {**base.packages, **_versions(kept.values())}
        has_same_limit = (
            self.previous is not None and self.previous.released_before == question.released_before
        )
        question = replace(
            question,
            preferred=preferred,
            exempt_from_date=exempt,
            settled=preferred if has_same_limit else base.packages,
            kept=kept if has_same_limit and self._has_python_of(base) else {},
            read_source=SourceReader(self.sources, self.os_image).release_metadata,
        )
        versions = resolve_versions(question, self.sources)
        added = [name for name in sorted(versions) if _must_be_installed(name, versions[name], question)]
        files = in_parallel(lambda name: self._file_of(name, versions[name], question, kept.get(name)), added)
        return list(files), set(versions)

    def _has_python_of(self, base: BaseContents) -> bool:
        """Whether the previous lock was made for that base's Python."""
        return self.previous is not None and self.previous.base.python == base.python

    def _kept_files(self, earlier: Sequence[LockedFile]) -> dict[str, LockedFile]:
        """The earlier files that came from an index and are not being upgraded, by their package."""
        before = self.previous.inputs if self.previous else self.inputs
        dropped = set(self.upgrade)
        dropped.update(wheel.name for wheel in before.local_wheels)
        dropped.update(step.package for step in before.steps if step.wheel)
        if self.previous:
            dropped.update(direct.file.name for direct in self.previous.direct)
        return {file.name: file for file in earlier if file.name not in dropped}

    def _file_of(
        self, name: str, version: str, question: VersionQuery, kept: LockedFile | None
    ) -> LockedFile:
        """The file to install for a chosen version. It is the `kept` one if that still fits."""
        if name in question.own_files:
            return question.own_files[name]
        allowed = self.inputs.hashes.get(name, []) if "python-packages" in question.requirements else []
        same_python = self._has_python_of(question.base)
        if kept and same_python and kept.version == version and (not allowed or kept.sha256 in allowed):
            return kept
        offers = release_files(name, version, self.sources)
        allowed_offers = [offer for offer in offers if offer.sha256 in allowed]
        best = best_file(allowed_offers or offers, question.base, self.inputs.platform)
        file = lock_offer(name, version, best, self.sources)
        if allowed and file.sha256 not in allowed:
            raise BuildError(
                f"{file.file} has the hash {file.sha256}, which no --hash in python.requirements allows.",
                "Check the index. If you trust that file, add its hash to the requirement.",
            )
        return file


def _must_be_installed(name: str, version: str, question: VersionQuery) -> bool:
    if name in question.supplied:
        return False
    if name in question.own_files or name not in question.base.packages:
        return True
    return Version(question.base.packages[name]) != Version(version)


def _stacking(lock: Lock, parents: Sequence[Lock] | None, previous: Lock | None) -> Stacking | None:
    """Put what is new above the first lock whose files are all still there."""
    if parents is None:
        return None
    choices = [(parent, parent.python_layers) for parent in parents]
    # A device that stays on an earlier parent keeps the layers that it has.
    if previous and len(previous.python_layers) > 1:
        choices.append((previous, previous.python_layers[:-1]))
    for other, layers in choices:
        shared = {file for layer in layers for file in layer}
        if other.conda == lock.conda and other.vllm == lock.vllm and shared <= set(lock.python):
            above = [*layers[1:], [file for file in lock.python if file not in shared]]
            return Stacking(
                listed_below=other.stacking.listed_below if other.stacking else sorted(other.inputs.listed),
                above=[[file.name for file in layer] for layer in above if layer],
            )
    return None


def _bounds_against_replacing(conda: Sequence[LockedFile], added: Sequence[LockedFile]) -> tuple[str, ...]:
    """A conda package that a wheel replaces is in the image twice, so ask conda for a version that can stay."""
    wanted = _versions(added)
    bounds = []
    for file in conda:
        version = wanted.get(canonicalize_name(file.name))
        if version:
            with suppress(InvalidVersion):
                operator = "<=" if Version(version) < Version(file.version) else ">="
                bounds.append(f"{file.name} {operator}{version}")
    return tuple(bounds)


def _not_installable(name: str) -> UsageError:
    return UsageError(
        f"steps: {name} is kept out by python.exclude, or by its own marker.",
        "Remove the step, or what keeps it out.",
    )


def _versions(files: Iterable[LockedFile]) -> dict[str, str]:
    return {file.name: file.version for file in files}
