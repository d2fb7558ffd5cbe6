"""What differs between two devices, local images or published ones, and what could not be compared."""

from collections.abc import Iterator, Mapping

from vllm_kiln._util.masking import MASK, is_secret, redact
from vllm_kiln._util.tables import Record
from vllm_kiln.commands.diff_contents import FILES_DIGEST, Contents
from vllm_kiln.commands.layer_files import LayerFiles

_SECTIONS = {
    "python": "Python packages",
    "conda": "conda packages",
    "system": "system packages",
    "patches": "patches",
    "variables": "variables",
    "settings": "serve flags and other settings",
    "inputs": "install scripts, templates and source trees",
    "model": "the model",
    "files": "files and start scripts, one by one",
    "labels": "labels",
    "configuration": "the image's configuration",
}


class Change(Record):
    name: str
    a: str | None
    b: str | None
    kind: str = ""


class Difference(Record):
    format: int = 1
    a: str
    b: str
    base: Change | None
    packages: list[Change]
    patches: list[Change]
    variables: list[Change]
    settings: list[Change]
    model: list[Change]
    files: list[Change]
    """The device's own files and start scripts. After them, with the kind `layer`, those in layers that differ."""
    labels: list[Change]
    configuration: list[Change]
    """How a container runs, such as its entrypoint and its user."""
    size: dict[str, int | None]
    """In bytes, unpacked. A published image gives its compressed size, as `a_compressed` or `b_compressed`."""
    evidence: dict[str, str]
    not_compared: list[str]
    """An empty section says nothing about these."""
    notes: list[str]

    @property
    def has_a_cause(self) -> bool:
        """Whether something was found that explains why layers differ."""
        return any((self.base, self.packages, self.patches, self.settings, self.model, self.files))


def difference(names: tuple[str, str], a: Contents, b: Contents) -> Difference:
    packages = []
    for kind in ("python", "conda", "system"):
        packages += _section_changes(a, b, kind, kind)
    files = _section_changes(a, b, "files")
    settings = [*_section_changes(a, b, "settings"), *_section_changes(a, b, "inputs")]
    if files:
        settings = [change for change in settings if change.name != FILES_DIGEST]
    return Difference(
        a=names[0],
        b=names[1],
        base=Change(name="base", a=a.base, b=b.base) if _bases_differ(a.base, b.base) else None,
        packages=packages,
        patches=_section_changes(a, b, "patches"),
        variables=_section_changes(a, b, "variables"),
        settings=settings,
        model=_section_changes(a, b, "model"),
        files=files,
        labels=_section_changes(a, b, "labels"),
        configuration=_section_changes(a, b, "configuration"),
        size={_size_key("a", a): a.size, _size_key("b", b): b.size},
        evidence={"a": a.evidence, "b": b.evidence},
        not_compared=list(_not_compared({names[0]: a, names[1]: b})),
        notes=[*a.notes, *b.notes],
    )


def with_layer_files(result: Difference, found: LayerFiles) -> Difference:
    named = {change.name for change in result.files}
    files = [change for change in _changes(found.a, found.b, "layer") if change.name not in named]
    not_compared = list(result.not_compared)
    if found.unread_steps:
        steps = ", ".join(step or "all steps" for step in found.unread_steps)
        not_compared.append(f"the files in layers that differ, but are too large or not at hand: {steps}")
    notes = list(result.notes)
    if any(change.a is None or change.b is None for change in files):
        notes.append(
            "Shared layers were not read, so a file that only one side lists may also be in one of those."
        )
    return result.model_copy(
        update={"files": [*result.files, *files], "not_compared": not_compared, "notes": notes}
    )


def _not_compared(sides: Mapping[str, Contents]) -> Iterator[str]:
    unknown: dict[str, list[str]] = {}
    for section, title in _SECTIONS.items():
        lacking = [name for name, side in sides.items() if section not in side.sections]
        if lacking:
            unknown.setdefault(" and ".join(lacking), []).append(title)
        elif any(section in side.partial for side in sides.values()):
            yield f"{title} that a device gets from its base"
    devices = [name for name, side in sides.items() if side.layers is None]
    if devices:
        unknown.setdefault(" and ".join(devices), []).append("the files that a build makes")
    for names, titles in unknown.items():
        yield f"not known of {names}: {'; '.join(titles)}"
    if any(side.base == "unknown" for side in sides.values()):
        yield "the base, which no label names"


def _size_key(side: str, contents: Contents) -> str:
    return f"{side}_compressed" if contents.is_compressed else side


def _section_changes(a: Contents, b: Contents, section: str, kind: str = "") -> list[Change]:
    if section not in a.sections or section not in b.sections:
        return []
    changes = _changes(a.sections[section], b.sections[section], kind)
    partial_sides = [side for side in (a, b) if section in side.partial]
    if len(partial_sides) != 1:  # Two devices lack the same part, so all that they have can be compared.
        return changes
    return [change for change in changes if change.name in partial_sides[0].sections[section]]


def _changes(one: Mapping[str, str], other: Mapping[str, str], kind: str = "") -> list[Change]:
    return [
        Change(name=name, a=_shown(name, one), b=_shown(name, other), kind=kind)
        for name in sorted({*one, *other})
        if one.get(name) != other.get(name)
    ]


def _shown(name: str, values: Mapping[str, str]) -> str | None:
    if name not in values:
        return None
    return MASK if is_secret(name, values[name]) else redact(values[name])


def _bases_differ(one: str, other: str) -> bool:
    """A device that has not pinned its base knows no digest."""
    if "@" in one and "@" in other:
        return one != other
    return one.partition("@")[0] != other.partition("@")[0]
