"""A vLLM tree on a device whose vLLM is a compiled wheel: the tree's Python files go on top of that wheel.

The wheel is that of the release or commit which the tree is based on, here called its origin. That is right only while
all that the wheel was compiled from is the same in both.
"""

import hashlib
import re
import tarfile
import zipfile
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from packaging.requirements import Requirement

from vllm_kiln._util.files import value_sha256
from vllm_kiln._util.source_trees import list_tree
from vllm_kiln._util.user_files import decode_text, tomllib
from vllm_kiln.devices.requirements import read_requirements
from vllm_kiln.devices.values import package_name
from vllm_kiln.downloads.packages import Packages
from vllm_kiln.downloads.store import LockedFile
from vllm_kiln.downloads.vllm_commits import source_of_commit
from vllm_kiln.errors import UsageError, first_few
from vllm_kiln.locking.lock_file import LockInputs, TreeOnWheel
from vllm_kiln.locking.python_files import lock_offer, release_files, source_release
from vllm_kiln.locking.vllm_source import explaining_damage, wheel_metadata

# What vLLM's build compiles, what steers that, and what it would have compiled.
_NATIVE = re.compile(
    r"(csrc|cmake|rust)/.*(?<!\.md)|CMakeLists\.txt|rust-toolchain\.toml|setup\.py|tools/build_\w+\.py"
    r"|vllm/(.*\.so|vllm-rs)"
)
_PROJECT = "pyproject.toml"
_REQUIREMENTS = re.compile(r"requirements[/-][^/]+\.txt")
# A wheel has the requirements of one of these. The first is the usual one.
_TARGETS = ("cuda", "cpu", "rocm", "xpu", "tpu", "common")
_MOST_NAMED = 20


@dataclass(frozen=True)
class _Source:
    """What matters here of a tree or a source archive."""

    name: str
    package_files: set[str]
    native: dict[str, str]
    """The hash of each file that the wheel's compiled part depends on."""
    requirement_files: dict[str, str]

    def requirements(self, target: str) -> list[str]:
        for file in (f"requirements/{target}.txt", f"requirements-{target}.txt"):  # The second, before 0.8.
            if file in self.requirement_files:
                return read_requirements(file, self.requirement_files.get, self.name).wanted
        return []


def build_digest(tree: Path) -> str:
    """It is among the lock's inputs, so an edit to native code or requirements is checked again."""
    source = _read(tree, fetched=False)
    return value_sha256([source.native, source.requirement_files])


def fit_tree(tree: Path, wheel: LockedFile, inputs: LockInputs, packages: Packages) -> TreeOnWheel:
    """Raise if the wheel's kernels are not the tree's."""
    ours = _read(tree, fetched=bool(inputs.vllm_pin))
    origin = _read(_source_of_origin(inputs, packages), fetched=True)
    wheel_path = packages.path(wheel.sha256)
    published = wheel_metadata(wheel_path).get_all("Requires-Dist", [])
    target = _target_of(published, origin)
    before = _by_package(origin.requirements(target))
    after = _by_package(ours.requirements(target))
    moved = _differing(before, after)

    native = _differing(origin.native, ours.native)
    if "torch" in moved:  # Kernels are compiled for one PyTorch.
        native.append(f"the torch of requirements/{target}.txt")
    if native:
        raise _other_kernels(native, inputs)

    kept = [line for line in published if package_name(line) not in moved or "extra ==" in line]
    added = [line for name in moved for line in after.get(name, [])]
    with zipfile.ZipFile(wheel_path) as archive:
        built = _only_in_wheel(archive.namelist(), origin.package_files)
    return TreeOnWheel(built=built, requirements=[*kept, *added] if moved else None)


def _other_kernels(files: list[str], inputs: LockInputs) -> UsageError:
    origin = f"the commit {inputs.vllm_commit[:12]}" if inputs.vllm_commit else f"vLLM {inputs.vllm_version}"
    return UsageError(
        f"vllm.source cannot use the compiled kernels of {origin}, because its native code or its build differs: "
        f"{first_few(files, _MOST_NAMED)}.",
        "If the source is based on another release, set vllm.version to that. If it is based on the main branch, "
        "set vllm.commit to the output of `git merge-base HEAD origin/main`.\n"
        "If the changes are your own, compile a wheel with vLLM's own build, and name it: "
        'source = { path = "vllm-....whl" }.',
    )


def _source_of_origin(inputs: LockInputs, packages: Packages) -> Path:
    if inputs.vllm_commit:
        return source_of_commit(inputs.vllm_commit, packages.site)
    offer = source_release(release_files("vllm", inputs.vllm_version, packages))
    if offer is None:
        raise UsageError(
            f"No configured index has the source archive of vLLM {inputs.vllm_version}, so nothing shows that "
            "its kernels fit vllm.source.",
            "Set vllm.commit to the commit of that release, in place of vllm.version.",
        )
    archive = lock_offer("vllm", inputs.vllm_version, offer, packages)
    packages.fetch([archive])
    return packages.named_path(archive.sha256, archive.file)


def _read(source: Path, *, fetched: bool) -> _Source:
    found = _Source(str(source), set(), {}, {})
    with explaining_damage(str(source)):
        for name, read in _files_in(source, fetched=fetched):
            if _NATIVE.fullmatch(name):
                found.native[name] = hashlib.sha256(read()).hexdigest()
            elif name == _PROJECT:
                found.native[name] = _packaging_digest(decode_text(read(), f"{source}/{name}"))
            elif _REQUIREMENTS.fullmatch(name):
                found.requirement_files[name] = decode_text(read(), f"{source}/{name}")
            elif name.startswith("vllm/"):
                found.package_files.add(name)
    return found


def _files_in(source: Path, *, fetched: bool) -> Iterator[tuple[str, Callable[[], bytes]]]:
    """Each file's path from the top of the tree, and a function that reads it."""
    if source.is_dir():
        for name, path in list_tree(source, fetched=fetched).files.items():
            yield name, path.read_bytes
        return
    with tarfile.open(source) as archive:
        for member in archive:
            stream = archive.extractfile(member) if member.isfile() else None
            if stream:
                yield member.name.partition("/")[2], stream.read


def _packaging_digest(text: str) -> str:
    """The rest of that file sets up linters and tests."""
    try:
        project = tomllib.loads(text)
    except ValueError:
        return value_sha256(text)
    return value_sha256(repr([project.get("build-system"), project.get("project")]))


def _target_of(published: Iterable[str], origin: _Source) -> str:
    """The target whose requirements are nearest to the wheel's."""
    names = {package_name(line) for line in published if "extra ==" not in line}
    return min(_TARGETS, key=lambda target: len(names ^ set(map(package_name, origin.requirements(target)))))


def _by_package(lines: Iterable[str]) -> dict[str, list[str]]:
    found: dict[str, list[str]] = {}
    for line in lines:
        found.setdefault(package_name(line), []).append(str(Requirement(line)))
    return found


def _differing(before: Mapping[str, object], after: Mapping[str, object]) -> list[str]:
    return sorted(name for name in {*before, *after} if before.get(name) != after.get(name))


def _only_in_wheel(wheel_files: Iterable[str], source_files: Collection[str]) -> list[str]:
    """What the wheel's build added to the package. A folder that is wholly the build's stands for its files."""
    in_source = {str(folder) for name in source_files for folder in (Path(name), *Path(name).parents)}
    added = set()
    for name in wheel_files:
        if name.startswith("vllm/") and not name.endswith("/") and name not in in_source:
            from_the_top = [*reversed(Path(name).parents), Path(name)]
            added.add(next(str(path) for path in from_the_top if str(path) not in in_source))
    return sorted(added)
