"""The kinds of value in device files, each with its check."""

import os
import posixpath
import re
from collections.abc import Callable, Iterable
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import cache
from itertools import product
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import unquote, urlsplit

from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import InvalidWheelFilename, canonicalize_name, parse_wheel_filename
from packaging.version import Version
from pydantic import AfterValidator, BeforeValidator, ValidationInfo

from vllm_kiln._util import paths
from vllm_kiln._util.files import value_sha256
from vllm_kiln._util.masking import HOW_TO_WRITE, is_misread, remember_password_in
from vllm_kiln._util.tables import Line, Merges, matching
from vllm_kiln._util.user_files import read_text, user_path
from vllm_kiln.devices import serve_arguments, variables
from vllm_kiln.devices.requirements import ARCHIVES, Direct, Requirements, read_requirements
from vllm_kiln.downloads.models import HUB_NAME
from vllm_kiln.errors import UsageError, suggestion
from vllm_kiln.registry.references import refuse_password_in
from vllm_kiln.site.addresses import without_login

PATCH_SUFFIXES = (".patch", ".diff", ".py")
CONDA_TORCH = "pytorch"
IMAGE_CONTEXT = "docker-image://"
_OUR_LABELS = re.compile(r"io\.vllm-kiln\..*|org\.opencontainers\.image\.(created|revision|base\..*)")
_PROJECT_FILES = ("pyproject.toml", "setup.py")


@cache
def built_in_patches() -> dict[str, list[Path]]:
    """Map each id to its module or its diffs. `ID@LABEL.patch` holds the diff for one range of versions."""
    found: dict[str, list[Path]] = {}
    diffs = paths.BUILT_IN_PATCHES.glob("*.patch")
    modules = paths.BUILT_IN_RUNTIME_PATCHES.glob("[!_]*.py")
    for path in sorted([*diffs, *modules]):
        found.setdefault(patch_id(path.name), []).append(path)
    return found


def patch_files(entry: str) -> list[Path]:
    return [Path(entry)] if Path(entry).is_absolute() else built_in_patches()[entry]


def patch_id(entry: str) -> str:
    path = Path(entry)
    name = path.stem if path.suffix in PATCH_SUFFIXES else path.name
    stem = name.partition("@")[0]
    return stem.replace("_", "-") if path.suffix == ".py" else stem


@cache
def package_name(entry: str) -> str:
    """The normalised name in an entry. A project that is only given by its place gets one made from that."""
    direct = Direct.of(entry)
    if not direct:
        return canonicalize_name(Requirement(entry).name)
    if direct.file_name.endswith(".whl"):
        return parse_wheel_filename(direct.file_name)[0]
    # An archive of inputs has the address without its login, and must give the same name.
    place = direct.place if direct.is_local else without_login(direct.place)
    return direct.name or f"project-{value_sha256(place)[:8]}"


def is_local_wheel(entry: str) -> bool:
    return entry.startswith("/") and entry.endswith(".whl")


def conda_name(spec: str) -> str:
    return re.split(r"[\s=<>!~\[]", spec, maxsplit=1)[0].lower()


def names_no_version(conda_spec: str) -> bool:
    words_after_name = conda_spec[len(conda_name(conda_spec)) :].split()
    return not words_after_name or words_after_name[0] == "*"


def matches_any(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def address(value: str) -> str:
    if is_misread(value):
        raise ValueError("is not a valid URL. Write it as https://HOST[:PORT]/PATH.")
    return value


def _image_reference(value: str) -> str:
    try:
        refuse_password_in(value)
    except UsageError as error:
        raise ValueError(f"{error.problem} Log in with `docker login`.") from None
    if not re.fullmatch(r"[a-zA-Z0-9][\w./:@-]*", value):
        raise ValueError(f"{value!r} is not an image reference.")
    return value


def _optional_image_reference(value: str) -> str:
    return _image_reference(value) if value else ""


def _normalised_by(parse: Callable[[str], object], expectation: str) -> AfterValidator:
    def normalise(value: str) -> str:
        try:
            return str(parse(value))
        except ValueError:
            raise ValueError(f"{value!r} is not {expectation}.") from None

    return AfterValidator(normalise)


def _beside_file(value: str, info: ValidationInfo) -> Path:
    return user_path(value.replace("\\", "/"), info.context["folder"] if info.context else Path())


def _exists(path: Path) -> bool:
    try:
        path.stat()
    except (FileNotFoundError, NotADirectoryError):
        return False
    except OSError as error:
        raise ValueError(f"{path} cannot be read: {error.strerror}.") from None
    return True


def _existing_path(value: str, info: ValidationInfo) -> str:
    path = _beside_file(value, info)
    if not _exists(path):
        raise ValueError(f"{path} does not exist. Paths are relative to the file that names them.")
    return str(path)


def inside(path: Path, folder: Path) -> Path:
    """The real path. A link in a device's folder may not bring in what lies outside, such as a key."""
    real = user_path(path)
    if path.is_relative_to(folder) and not real.is_relative_to(user_path(folder)):
        raise ValueError(
            f"{path} leads out of the device's folder, by a symbolic link to {real}. "
            "Copy that into the folder, or name its own path."
        )
    return real


def refuse_links_out(tree: Path, names: Iterable[str], device_files: Iterable[Path]) -> None:
    """Stop at any file of the tree that is a link out of a device's folder."""
    try:
        for name, file in product(names, device_files):
            inside(tree / name, user_path(file.parent))
    except ValueError as error:
        raise UsageError(str(error)) from None


def _typed_path(value: str, folder: Path) -> Path:
    return Path(os.path.normpath(folder / os.path.expanduser(value.replace("\\", "/"))))


def _folder_of(info: ValidationInfo) -> Path:
    return Path(os.path.abspath(info.context["folder"] if info.context else ""))


def _own_path(value: str, info: ValidationInfo) -> str:
    if not value:
        return ""
    folder = _folder_of(info)
    path = inside(_typed_path(value, folder), folder)
    return _existing_path(str(path), info)


def own_file(value: str, info: ValidationInfo) -> str:
    path = _own_path(value, info)
    if not os.path.isfile(path):
        raise ValueError(f"{value!r} is not a file.")
    return path


def _named_context(value: str, info: ValidationInfo) -> str:
    """An image stays as it is written, and a folder becomes its real path. `""` removes an inherited context."""
    if value.startswith(IMAGE_CONTEXT):
        _image_reference(value.removeprefix(IMAGE_CONTEXT))
        return value
    if "://" in value:
        raise ValueError(f'must be a folder, or "{IMAGE_CONTEXT}IMAGE".')
    path = _own_path(value, info)
    if path and not os.path.isdir(path):
        raise ValueError(f'{path} is a file. Give a folder, or "{IMAGE_CONTEXT}IMAGE".')
    return path


def _model(value: str, info: ValidationInfo) -> str:
    if not value or (HUB_NAME.fullmatch(value) and not os.path.lexists(_folder_of(info) / value)):
        return value
    path = _own_path(value, info)
    if not os.path.isdir(path):
        raise ValueError(f"{path} is a file. Give the folder that contains the model's config.json.")
    return path


def _target(value: str) -> str:
    if not value.startswith("/") or ".." in value.split("/") or not value.strip("/."):
        raise ValueError('must be an absolute path in the image, such as "/opt/team/chat.jinja".')
    path = posixpath.normpath(f"/{value.lstrip('/')}")
    return f"{path}/" if value.endswith("/") else path


def _label(name: str) -> str:
    if _OUR_LABELS.fullmatch(name):
        raise ValueError("vllm-kiln sets this label itself. Choose another name.")
    return name


def _without_comment(entry: str) -> str:
    return re.split(r"(?:^|\s)#", entry, maxsplit=1)[0].strip()


def included_file(entry: object) -> str:
    """The FILE of an entry `-r FILE`."""
    if not isinstance(entry, str):
        return ""
    found = re.fullmatch(r"(?:-r|--requirement)[\s=]*(.+)", _without_comment(entry))
    return found[1] if found else ""


def _package(value: str, info: ValidationInfo) -> str:
    entry = re.sub(r"^(-e|--editable)[\s=]+", "", _without_comment(value))
    if entry.startswith("-"):
        raise ValueError(
            f"{entry.split()[0].partition('=')[0]} is an option of pip, and no package. "
            "Name an index under [mirrors] in kiln.toml (docs/reference/settings.md)."
        )
    return _checked_entry(entry, _folder_of(info), _folder_of(info))


def _checked_entry(entry: str, beside: Path, folder: Path) -> str:
    """Check a requirement, a path or an address. A path is relative to `beside`, and is made absolute."""
    direct = Direct.of(entry)
    if not direct:
        return _from_an_index(entry)
    if direct.place.startswith("file:"):
        direct = replace(direct, place=unquote(urlsplit(direct.place).path))
    if direct.is_local:
        path = inside(_typed_path(direct.place, beside), folder)
        _check_local_package(path)
        direct = replace(direct, place=str(path))
    else:
        _check_package_address(direct.place)
    if direct.file_name.endswith(".whl"):
        _check_wheel_name(direct.file_name)
    return str(direct)


def _check_local_package(path: Path) -> None:
    if not _exists(path):
        raise ValueError(f"{path} does not exist. Paths are relative to the file that names them.")
    if path.name.endswith(ARCHIVES):
        return
    if not any((path / name).is_file() for name in _PROJECT_FILES):
        raise ValueError(
            f"{path} is no wheel, no source archive, and no folder with a pyproject.toml or setup.py."
        )


def _check_package_address(place: str) -> None:
    if is_misread(place):
        raise ValueError(f"has a URL that is not valid. {HOW_TO_WRITE}")
    if "${" not in place and not place.startswith("git+ssh:"):
        remember_password_in(place)
    if not re.fullmatch(r"(https?|git\+(https?|ssh|file|git))://\S+|git\+file:///.+", place):
        raise ValueError("a URL must start with https://, http:// or git+, and contain no space.")


def read_requirements_file(file: Path, folder: Path) -> Requirements:
    return _read_with_includes(file, folder, [])


def requirements_files(file: Path, folder: Path) -> list[Path]:
    """That file, and each one that it includes."""
    read: list[Path] = []
    _read_with_includes(file, folder, read)
    return read


def _read_with_includes(file: Path, folder: Path, read: list[Path]) -> Requirements:
    def text_of(name: str) -> str | None:
        path = inside(_typed_path(name, file.parent), folder)
        if not os.path.lexists(path):
            return None
        read.append(path)
        return read_text(path)

    # pip starts a path where it is run, which as a rule is the folder of the first file.
    return read_requirements(
        file.name, text_of, str(file.parent), lambda entry: _checked_entry(entry, file.parent, folder)
    )


def _check_wheel_name(name: str) -> None:
    try:
        parse_wheel_filename(name)
    except InvalidWheelFilename:
        raise ValueError(
            f"{name!r} is not a wheel's file name. Keep the name that it was built with."
        ) from None


def _from_an_index(entry: str) -> str:
    try:
        return str(Requirement(entry))
    except InvalidRequirement:
        raise ValueError(
            f'{entry!r} is neither a requirement such as "orjson>=3" nor a path or URL.'
        ) from None


def _requirement(value: str, info: ValidationInfo) -> str:
    entry = _package(value, info)
    if Direct.of(entry) and not is_local_wheel(entry):
        raise ValueError(
            "only python.packages takes a project or a URL. Give a requirement or a wheel's path."
        )
    return entry


def _patch(value: str, info: ValidationInfo) -> str:
    """A file beside the device file becomes its path; a built-in patch becomes its id."""
    path = _beside_file(value, info)
    if _exists(path) and path.is_file():
        return str(path)
    if "/" not in value and patch_id(value) in built_in_patches():
        return patch_id(value)
    beside = (file.name for file in path.parent.glob("*") if file.suffix in PATCH_SUFFIXES)
    hint = suggestion(value, [*built_in_patches(), *beside])
    raise ValueError(f"{value!r} is neither a file beside this one nor a built-in patch.{hint}")


def with_distinct_names(entries: list[str]) -> list[str]:
    """An image knows each patch by its id, which is its file's name."""
    seen: dict[tuple[str, bool], str] = {}
    for entry in entries:
        is_runtime_patch = patch_files(entry)[0].suffix == ".py"
        earlier = seen.setdefault((patch_id(entry), is_runtime_patch), entry)
        if earlier != entry:
            raise ValueError(f"{earlier} and {entry} share the name {patch_id(entry)!r}. Rename one of them.")
    return entries


def _whole_number_as_text(value: Any) -> Any:
    return str(value) if type(value) is int else value


def _starting_with_a_flag(arguments: list[str]) -> list[str]:
    if arguments and not arguments[0].startswith("-"):
        raise ValueError('must start with a flag, as in ["--max-model-len", "4096"].')
    return arguments


Word = Annotated[Line, BeforeValidator(_whole_number_as_text, str | int)]
VersionText = Annotated[Line, _normalised_by(Version, 'a version such as "0.32.0"')]
VersionRange = Annotated[Line, _normalised_by(SpecifierSet, 'a range of versions such as ">=2.5,<2.6"')]
ExistingPath = Annotated[Line, AfterValidator(_existing_path)]
PackageRequirement = Annotated[Line, AfterValidator(_requirement)]
PackageEntry = Annotated[str, matching(r"[^\x00\n\r]*", "one line"), AfterValidator(_package)]
OwnPath = Annotated[Line, AfterValidator(_own_path)]
OwnFile = Annotated[Line, AfterValidator(own_file)]
ContextName = Annotated[str, matching(r"\w[\w.:/-]*", "the name of a build context")]
NamedContext = Annotated[Line, AfterValidator(_named_context)]
ModelName = Annotated[Line, AfterValidator(_model)]
Target = Annotated[Line, AfterValidator(_target)]
PackagePattern = Annotated[
    str,
    matching(r"[\w.*-]+", "a package name or pattern"),
    AfterValidator(lambda name: canonicalize_name(name)),
]
CondaSpec = Annotated[str, matching(r"[\w.-][\w .*=<>!~,|+-]*", 'a conda package such as "python 3.12.*"')]
PatchEntry = Annotated[Line, AfterValidator(_patch)]
ImageReference = Annotated[str, AfterValidator(_image_reference)]
OptionalImage = Annotated[str, AfterValidator(_optional_image_reference)]
VariableName = Annotated[str, matching(r"[A-Za-z_][A-Za-z0-9_]*", "a variable name (letters, digits and _)")]
Variables = dict[VariableName, Word]
LabelName = Annotated[Line, matching(r"[^\s=]+", "a label's name"), AfterValidator(_label)]
Labels = dict[LabelName, Word]
ServeArguments = Annotated[list[Word], AfterValidator(_starting_with_a_flag)]
MergedArguments = Annotated[
    ServeArguments, Merges(serve_arguments.merged, "remove_args", serve_arguments.without)
]
Flag = Annotated[str, matching(r"--?[A-Za-z][\w-]*", 'a flag with no value, such as "--dtype"')]
ImageVariables = Annotated[
    dict[VariableName, Annotated[Word, AfterValidator(variables.checked)]], Merges(variables.merged)
]
