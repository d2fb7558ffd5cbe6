"""The kinds of value that device files hold, each with its check."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Annotated, Any

from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.utils import InvalidWheelFilename, canonicalize_name, parse_wheel_filename
from packaging.version import InvalidVersion, Version
from pydantic import AfterValidator, BeforeValidator, ValidationInfo

from vllm_kiln import paths
from vllm_kiln.errors import suggestion
from vllm_kiln.redaction import CREDENTIALS_IN_ADDRESS, SECRET_NAME

PATCH_SUFFIXES = (".patch", ".diff", ".py")
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0a-\x1f\x7f\x85\u2028\u2029]")


def built_in_patches() -> dict[str, list[Path]]:
    """Map each id to its module or its diffs. `ID@LABEL.patch` holds the diff for one range of versions."""
    found: dict[str, list[Path]] = {}
    for path in sorted(
        [*paths.BUILT_IN_PATCHES.glob("*.patch"), *paths.BUILT_IN_RUNTIME_PATCHES.glob("[!_]*.py")]
    ):
        found.setdefault(patch_id(path.name), []).append(path)
    return found


def patch_id(entry: str) -> str:
    path = Path(entry)
    stem = (path.stem if path.suffix in PATCH_SUFFIXES else path.name).partition("@")[0]
    return stem.replace("_", "-") if path.suffix == ".py" else stem


def package_name(entry: str) -> str:
    """The normalised name in a requirement or a wheel's path."""
    if entry.endswith(".whl"):
        return parse_wheel_filename(Path(entry).name)[0]
    return canonicalize_name(Requirement(entry).name)


def conda_name(spec: str) -> str:
    return re.split(r"[\s=<>!~\[]", spec, maxsplit=1)[0].lower()


def matching(pattern: str, expectation: str) -> AfterValidator:
    def check(value: str) -> str:
        if not re.fullmatch(pattern, value):
            raise ValueError(f"{value!r} is not {expectation}.")
        return value

    return AfterValidator(check)


def _one_line(value: str) -> str:
    if _CONTROL_CHARACTER.search(value):
        raise ValueError(
            "holds a line break or control character, which a Dockerfile cannot carry. Remove it."
        )
    if CREDENTIALS_IN_ADDRESS.search(value) and not value.startswith("ssh://"):
        raise ValueError("holds an address with a password. Keep credentials in kiln.toml or ~/.netrc.")
    return value


def _version(value: str) -> str:
    try:
        return str(Version(value))
    except InvalidVersion:
        raise ValueError(f'{value!r} is not a version such as "0.32.0".') from None


def _specifier(value: str) -> str:
    try:
        return str(SpecifierSet(value))
    except InvalidSpecifier:
        raise ValueError(f'{value!r} is not a range of versions such as ">=2.5,<2.6".') from None


def _beside_file(value: str, info: ValidationInfo) -> Path:
    folder: Path = info.context["folder"] if info.context else Path.cwd()
    return (folder / Path(value.replace("\\", "/")).expanduser()).resolve()


def _existing_path(value: str, info: ValidationInfo) -> str:
    path = _beside_file(value, info)
    if not path.exists():
        raise ValueError(f"{path} does not exist. Paths are relative to the device file.")
    return str(path)


def _requirement(value: str, info: ValidationInfo) -> str:
    value = value.strip()
    try:
        if value.endswith(".whl") and "://" not in value:
            package_name(value.replace("\\", "/"))
            return _existing_path(value, info)
        requirement = Requirement(value)
    except InvalidWheelFilename:
        raise ValueError(
            f"{value!r} is not a wheel's file name. Keep the name that it was built with."
        ) from None
    except InvalidRequirement:
        raise ValueError(
            f'{value!r} is neither a requirement such as "orjson>=3" nor a path to a wheel.'
        ) from None
    if requirement.url:
        raise ValueError("a lock holds no addresses. Save the wheel beside this file, and list its path.")
    return str(requirement)


def _patch(value: str, info: ValidationInfo) -> str:
    """A file beside the device file becomes its path; a built-in patch becomes its id."""
    path = _beside_file(value, info)
    if path.is_file():
        return str(path)
    if "/" not in value and patch_id(value) in built_in_patches():
        return patch_id(value)
    known = [
        *built_in_patches(),
        *(file.name for file in path.parent.glob("*") if file.suffix in PATCH_SUFFIXES),
    ]
    raise ValueError(
        f"{value!r} is neither a file beside this one nor a built-in patch.{suggestion(value, known)}"
    )


def _whole_number_as_text(value: Any) -> Any:
    return str(value) if type(value) is int else value


def _without_secrets(variables: dict[str, str]) -> dict[str, str]:
    for name, value in variables.items():
        if SECRET_NAME.search(name) and value and not value.isdigit():
            raise ValueError(
                f"{name} would be stored in the image. Pass it at run time: docker run -e {name}."
            )
    return variables


def _arguments_without_secrets(arguments: list[str]) -> list[str]:
    for argument in arguments:
        flag = argument.partition("=")[0]
        if flag.startswith("--") and SECRET_NAME.search(flag):
            raise ValueError(f"the value of {flag} would be stored in the image. Pass it at run time.")
    if arguments and not arguments[0].startswith("-"):
        raise ValueError('must start with a flag, as in ["--max-model-len", "4096"].')
    return arguments


Line = Annotated[str, AfterValidator(_one_line)]
Word = Annotated[Line, BeforeValidator(_whole_number_as_text)]
VersionText = Annotated[Line, AfterValidator(_version)]
VersionRange = Annotated[Line, AfterValidator(_specifier)]
ImagePath = Annotated[Line, matching(r"(/.*)?", "an absolute path in the image")]
HostPath = Annotated[Line, matching(r"\??/[^,:]*", "an absolute path on the host")]
ExistingPath = Annotated[Line, AfterValidator(_existing_path)]
PackageRequirement = Annotated[Line, AfterValidator(_requirement)]
PackagePattern = Annotated[
    str,
    matching(r"[\w.*-]+", "a package name or pattern"),
    AfterValidator(lambda name: canonicalize_name(name)),
]
CondaSpec = Annotated[str, matching(r"[\w.-]+[\w .*=<>!~,|+-]*", 'a conda package such as "python 3.12.*"')]
PatchEntry = Annotated[Line, AfterValidator(_patch)]
ImageReference = Annotated[str, matching(r"[a-zA-Z0-9][\w./:@-]*", "an image reference")]
VariableName = Annotated[str, matching(r"[A-Za-z_][A-Za-z0-9_]*", "a variable name (letters, digits and _)")]
Variables = Annotated[dict[VariableName, Word], AfterValidator(_without_secrets)]
ServeArguments = Annotated[list[Word], AfterValidator(_arguments_without_secrets)]
