"""Read what a Python project declares about itself, without running any of its code."""

import email
import shutil
import zipfile
from dataclasses import dataclass
from email.message import Message
from pathlib import Path
from typing import Any

from packaging.markers import Marker
from packaging.requirements import Requirement
from packaging.version import Version

from vllm_kiln._util.user_files import read_text, tomllib

_DEFAULT_BACKEND = "setuptools.build_meta:__legacy__"
# These ask for a compiler's helpers when they are run, beyond build-system.requires.
_BACKENDS_THAT_ASK_FOR_MORE = ("maturin", "mesonpy", "scikit_build_core")
# Only since this version does PKG-INFO say which of its fields a build may change.
_FIRST_RELIABLE_METADATA = Version("2.2")


@dataclass(frozen=True)
class SourceProject:
    """An unpacked source archive. A wrong pyproject.toml raises ValueError."""

    folder: Path
    settings: dict[str, Any]

    @classmethod
    def unpack(cls, archive: Path, folder: Path) -> "SourceProject":
        if zipfile.is_zipfile(archive):
            shutil.unpack_archive(archive, folder, "zip")
        else:
            shutil.unpack_archive(archive, folder, "tar", filter="data")
        entries = list(folder.iterdir())
        if len(entries) == 1 and entries[0].is_dir():
            folder = entries[0]
        file = folder / "pyproject.toml"
        return cls(folder, tomllib.loads(read_text(file)) if file.exists() else {})

    @property
    def backend(self) -> str:
        return str(self._build_system.get("build-backend", _DEFAULT_BACKEND))

    @property
    def backend_path(self) -> list[str]:
        return list(self._build_system.get("backend-path", []))

    @property
    def build_requires(self) -> list[str]:
        lines = list(self._build_system.get("requires", ["setuptools"]))
        for requirement in map(Requirement, list(lines)):
            # Before 70.1, setuptools asks for `wheel` when it is run.
            if requirement.name == "setuptools" and not any(requirement.specifier.filter(["70.1", "999"])):
                lines.append("wheel")
        return lines

    @property
    def declares_all_build_tools(self) -> bool:
        if self.backend.partition(".")[0] in _BACKENDS_THAT_ASK_FOR_MORE:
            return False
        if "hooks" in str(self.settings.get("tool", {}).get("hatch", {})):
            return False
        scripts = filter(Path.is_file, (self.folder / "setup.py", self.folder / "setup.cfg"))
        return not any(b"setup_requires" in script.read_bytes() for script in scripts)

    def static_metadata(self) -> Message | None:
        """Its name, version and requirements, if the packaging standards forbid a build to change them."""
        return self._from_pkg_info() or self._from_pyproject()

    @property
    def _build_system(self) -> dict[str, Any]:
        return dict(self.settings.get("build-system", {}))

    def _pkg_info(self) -> Message:
        file = self.folder / "PKG-INFO"
        return email.message_from_bytes(file.read_bytes()) if file.is_file() else Message()

    def _from_pkg_info(self) -> Message | None:
        metadata = self._pkg_info()
        if Version(metadata.get("Metadata-Version", "1.0")) < _FIRST_RELIABLE_METADATA:
            return None
        if "requires-dist" in map(str.lower, metadata.get_all("Dynamic", [])):
            return None
        return metadata

    def _from_pyproject(self) -> Message | None:
        project = self.settings.get("project", {})
        version = project.get("version") or self._pkg_info()["Version"]
        if not (project.get("name") and version):
            return None
        if {"dependencies", "optional-dependencies"}.intersection(project.get("dynamic", [])):
            return None
        # Poetry reads its own table where the standard one lists nothing.
        if "dependencies" not in project and "poetry" in self.settings.get("tool", {}):
            return None
        metadata = Message()
        metadata["Name"] = project["name"]
        metadata["Version"] = str(Version(str(version)))
        if "requires-python" in project:
            metadata["Requires-Python"] = project["requires-python"]
        for line in project.get("dependencies", []):
            metadata["Requires-Dist"] = str(Requirement(line))
        for extra, lines in project.get("optional-dependencies", {}).items():
            for line in lines:
                metadata["Requires-Dist"] = _for_extra(line, extra)
        return metadata


def _for_extra(line: str, extra: str) -> str:
    requirement = Requirement(line)
    condition = f'extra == "{extra}"'
    requirement.marker = Marker(
        f"({requirement.marker}) and {condition}" if requirement.marker else condition
    )
    return str(requirement)
