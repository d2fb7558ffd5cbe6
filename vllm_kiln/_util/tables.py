"""The base classes of what is read from files, and the kinds of value that several of them contain."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, ValidationError

from vllm_kiln._util.masking import contains_password
from vllm_kiln.errors import UsageError

_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0a-\x1f\x7f\x85\u2028\u2029]")
PASSWORD_REFUSED = (
    "contains a URL with a password. Write the URL without it. Put a download's login in ~/.netrc, "
    "and pass the server's at run time. In a mirror's URL in kiln.toml, percent-encode it: / is %2F."
)
AnyOptions = TypeVar("AnyOptions", bound="Options")
PathText = Annotated[str, BeforeValidator(lambda value: str(value) if isinstance(value, Path) else value)]


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True, protected_namespaces=())


def first_problem(error: ValidationError) -> str:
    problem = error.errors()[0]
    key = ".".join(map(str, problem["loc"]))
    return f"{key}: {problem['msg']}" if key else problem["msg"]


class Frozen(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)


class Options(BaseModel):
    """The keywords of one of `Kiln`'s methods. Each is a flag of its command."""

    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True, protected_namespaces=())

    @classmethod
    def of(cls: type[AnyOptions], values: Mapping[str, Any]) -> AnyOptions:
        """A value of None stands for the default."""
        try:
            return cls(**{name: value for name, value in values.items() if value is not None})
        except ValidationError as error:
            raise UsageError(f"{first_problem(error)}.", "See docs/reference/python-api.md.") from None

    @classmethod
    def among(cls: type[AnyOptions], arguments: Mapping[str, Any]) -> AnyOptions:
        """Take each field from a method's `locals()`, so the method must have a keyword for every one."""
        return cls.of({name: arguments[name] for name in cls.model_fields})


class Table(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, defer_build=True)


@dataclass(frozen=True)
class Adds:
    """Marks a list that adds to the parent's. An entry replaces an inherited one with the same `identity`."""

    identity: Callable[[Any], str] = str
    removed_by: str = ""


@dataclass(frozen=True)
class Merges:
    """Marks a value that `combine` joins with the parent's. Both functions raise ValueError for a mistake."""

    combine: Callable[[Any, Any], Any]
    removed_by: str = ""
    remove: Callable[[Any, str], Any] | None = None


def matching(pattern: str, expectation: str) -> AfterValidator:
    def check(value: str) -> str:
        if not re.fullmatch(pattern, value):
            raise ValueError(f"{value!r} is not {expectation}.")
        return value

    return AfterValidator(check)


def _one_line(value: str) -> str:
    if _CONTROL_CHARACTER.search(value):
        raise ValueError(
            "contains a line break or control character, which a Dockerfile cannot carry. Remove it."
        )
    if contains_password(value):
        raise ValueError(PASSWORD_REFUSED)
    return value


Line = Annotated[str, AfterValidator(_one_line)]
ImagePath = Annotated[Line, matching(r"(/.*)?", "an absolute path in the image")]
