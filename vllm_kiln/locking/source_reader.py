"""Learn what a source archive requires. If only its build backend can say, that runs in a container.

The container has no network, and none of the user's variables or files. It is given the archive, a Python from the
conda channel, and the build tools, all of which the host has downloaded and has not run.
"""

import email
import json
import shutil
from dataclasses import dataclass, replace
from email.message import Message
from pathlib import Path
from typing import Any

import pyproject_hooks
from packaging.requirements import Requirement

from vllm_kiln._util.files import value_sha256, write_atomically
from vllm_kiln._util.paths import in_image_script
from vllm_kiln._util.platforms import Platform, parse_platform
from vllm_kiln.downloads.packages import Packages
from vllm_kiln.downloads.store import ARCHIVE_ERRORS, LockedFile
from vllm_kiln.engine.client import Engine
from vllm_kiln.engine.connecting import connect
from vllm_kiln.engine.containers import run_to_end
from vllm_kiln.engine.launch import Launch
from vllm_kiln.engine.os_image import ensure_os_image
from vllm_kiln.errors import BuildError, UnavailableError, UsageError, last_lines
from vllm_kiln.locking.lock_file import BaseContents, LockInputs
from vllm_kiln.locking.python_files import best_file, lock_offer, release_files
from vllm_kiln.locking.python_versions import resolve_versions
from vllm_kiln.locking.source_metadata import SourceProject
from vllm_kiln.locking.version_query import VersionQuery

_SECONDS = 1800
_WHEEL_REMEDY = "Or build its wheel yourself, and list that file in python.packages."
_START = """
set -e
install -m 755 /inputs/micromamba /tmp/micromamba
export HOME=/tmp MAMBA_ROOT_PREFIX=/tmp/mamba PATH="/tmp/python/bin:$PATH"
/tmp/micromamba create --yes --quiet --offline --no-rc --no-pyc --prefix /tmp/python --file /inputs/explicit.txt
exec python -c "$1"
"""


@dataclass(frozen=True)
class SourceArchive:
    label: str
    """What messages call it."""
    sha256: str
    fallback_version: str = ""
    """For a project that would ask git for its version."""


@dataclass(frozen=True)
class SourceReader:
    sources: Packages
    os_image: str
    readers_waiting: tuple[str, ...] = ()
    """The hashes of the archives whose build tools are being resolved."""

    def release_metadata(self, file: LockedFile, python: str) -> Message:
        """For a release on an index, which the store must have."""
        try:
            metadata, _ = self.read(SourceArchive(file.file, file.sha256), python, with_tools=False)
        except (*ARCHIVE_ERRORS, shutil.ReadError) as error:
            raise UsageError(f"{file.file} cannot be read: {error}", "Choose another version.") from None
        return metadata

    def read(self, archive: SourceArchive, python: str, *, with_tools: bool) -> tuple[Message, list[str]]:
        """Its metadata, and the requirements of its build. Those are complete only `with_tools`."""
        with self.sources.site.cache.scratch() as scratch:
            try:
                project = SourceProject.unpack(self.sources.path(archive.sha256), scratch / "source")
                metadata = project.static_metadata()
                tools = project.build_requires
            except (ValueError, TypeError, AttributeError) as error:
                problem = f"{archive.label}: its pyproject.toml cannot be used: {error}"
                raise UsageError(problem, "Correct it, or choose another version.") from None
            if metadata is None or (with_tools and not project.declares_all_build_tools):
                answer = self._remembered_answer(archive, project, python)
                metadata = email.message_from_string(answer["metadata"])
                tools = answer["tools"]
        return metadata, sorted(set(tools))

    def _remembered_answer(self, archive: SourceArchive, project: SourceProject, python: str) -> Any:
        python = ".".join(python.split(".")[:2])
        key = value_sha256([archive.sha256, archive.fallback_version, python])
        cached = self.sources.site.cache.folder("source-metadata") / f"{key}.json"
        if not cached.exists():
            write_atomically(cached, json.dumps(self._ask_backend(archive, project, python)))
        return json.loads(cached.read_text(encoding="utf-8"))

    def _ask_backend(self, archive: SourceArchive, project: SourceProject, python: str) -> Any:
        site = self.sources.site
        if archive.sha256 in self.readers_waiting:
            raise BuildError(f"{archive.label} needs itself in order to be built.", _WHEEL_REMEDY)
        engine = self._engine(archive)
        site.progress.activity(f"reading {archive.label} in a container")
        platform = parse_platform(engine.platform)
        image = ensure_os_image(engine, self.os_image, platform)
        has_version = (project.folder / "PKG-INFO").exists() or not archive.fallback_version
        variables = {} if has_version else {"SETUPTOOLS_SCM_PRETEND_VERSION": archive.fallback_version}
        tools = project.build_requires
        with site.cache.scratch() as scratch:
            copies, base = self._python_files(python, platform, scratch)
            copies["/inputs/source"] = self.sources.path(archive.sha256)
            copies["/inputs/library/pyproject_hooks"] = Path(pyproject_hooks.__file__).parent
            copies["/inputs/question.json"] = scratch / "question.json"
            # The backend may ask for further tools. It is then run a second time, with those.
            for _ in range(2):
                question = {"backend": project.backend, "backend_path": project.backend_path, "tools": tools}
                (scratch / "question.json").write_text(json.dumps(question), encoding="utf-8")
                files = copies | self._tool_files(archive, tools, base, platform)
                arguments = ["-c", _START, "start", in_image_script("ask_backend")]
                launch = Launch(image.id, "metadata", arguments, "sh", environment=variables, copies=files)
                output = run_to_end(engine, launch, _SECONDS)
                answer = output.printed_json() if output.exit_code == 0 else None
                if answer is None:
                    break
                if answer["metadata"]:
                    return answer
                tools = answer["tools"]
        raise BuildError(
            f"{archive.label} cannot say what it needs:\n{last_lines(output.stderr, 12)}",
            "Its build backend ran in a container with no network and no compiler. If the project is yours, declare "
            f"its version and dependencies under [project] in pyproject.toml. {_WHEEL_REMEDY}",
        )

    def _engine(self, archive: SourceArchive) -> Engine:
        try:
            return connect(self.sources.site)
        except UnavailableError as error:
            raise UnavailableError(
                f"{archive.label} has no wheel, and only its build code can say what it needs. "
                f"That code is run only in a container. {error.problem}",
                "Run `lock` on a machine with Docker or Podman. If the project is yours, you can instead declare "
                f"its version and dependencies under [project] in pyproject.toml. {_WHEEL_REMEDY}",
            ) from None

    def _python_files(
        self, python: str, platform: Platform, scratch: Path
    ) -> tuple[dict[str, Path], BaseContents]:
        """The files from which the container installs its Python, by their paths there, and what that Python is."""
        from rattler.package_streaming import extract  # rattler is slow to import.

        from vllm_kiln.locking.conda_packages import GLIBC, INSTALLER, solve_conda

        sources = self.sources
        installer = sources.site.call_in_child(solve_conda, [INSTALLER], platform)[-1]
        packages = sources.site.call_in_child(solve_conda, [f"python {python}.*", "pip"], platform)
        sources.fetch([installer, *packages])
        extract(sources.named_path(installer.sha256, installer.file), scratch / "installer")
        files = {f"/inputs/conda/{package.file}": sources.path(package.sha256) for package in packages}
        listing = "".join(f"file://{path}\n" for path in files)
        (scratch / "explicit.txt").write_text(f"@EXPLICIT\n{listing}", encoding="utf-8")
        files["/inputs/explicit.txt"] = scratch / "explicit.txt"
        files["/inputs/micromamba"] = scratch / "installer/bin/micromamba"
        version = next(package.version for package in packages if package.name == "python")
        return files, BaseContents(python=version, glibc=GLIBC, packages={})

    def _tool_files(
        self, archive: SourceArchive, tools: list[str], base: BaseContents, platform: Platform
    ) -> dict[str, Path]:
        for tool in map(Requirement, tools):
            if tool.url:
                raise UsageError(
                    f"{archive.label} asks for the build tool {tool.name} by its URL.",
                    f"A build tool must come from an index. {_WHEEL_REMEDY}",
                )
        reader = replace(self, readers_waiting=(*self.readers_waiting, archive.sha256))
        inputs = LockInputs(platform=str(platform), vllm_version="0", vllm_source="base")
        query = VersionQuery(
            {"project-build-packages": tools}, inputs, base, read_source=reader.release_metadata
        )
        files = []
        for name, version in resolve_versions(query, self.sources).items():
            offer = best_file(release_files(name, version, self.sources), base, inputs.platform)
            files.append(lock_offer(name, version, offer, self.sources))
        self.sources.indexes.check_refusals()
        self.sources.fetch(files)
        return {f"/inputs/tools/{file.file}": self.sources.path(file.sha256) for file in files}
