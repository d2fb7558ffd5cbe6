"""Make a `Device` of its merged settings, with all that depends on which of its files said what."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path

from vllm_kiln._util.plugin import serve_flags
from vllm_kiln.devices.device import Device, is_built_in
from vllm_kiln.devices.locked_parents import BuiltInParent
from vllm_kiln.devices.schema import Base, Spec
from vllm_kiln.devices.trimming import inherited_trims
from vllm_kiln.devices.values import package_name, patch_id
from vllm_kiln.host.hardware import Hardware

_CPU_FLAGS = {"avx2": "avx2", "avx512": "avx512f", "amx": "avx512_bf16"}


@dataclass(frozen=True)
class Link:
    """One device of a chain."""

    specs: dict[Path, Spec]
    """The keys of its own file, and then those of each file that it includes. An earlier one wins."""

    @property
    def file(self) -> Path:
        return next(iter(self.specs))


def specs_of(links: Sequence[Link]) -> list[Spec]:
    return [spec for link in links for spec in link.specs.values()]


def make_device(name: str, links: Sequence[Link], spec: Spec, parent: BuiltInParent | None) -> Device:
    """`links` start with the device's own, and `spec` is all of them merged."""
    specs = specs_of(links)
    own_specs = specs_of(links[:1])
    users_links = [link for link in links if not is_built_in(link.file)]
    users_specs = specs_of(users_links)
    # The last device of the chain extends nothing, so it adds to no other.
    adding_count = len([link for link in links[:-1] if not is_built_in(link.file)])
    adding_specs = specs_of(links[:adding_count])
    inherited_specs = specs_of(links[adding_count:])
    derived = {
        # A budget is not inherited: a child that adds packages is meant to be larger.
        "size_budget": next(
            (own.size_budget for own in own_specs if "size_budget" in own.model_fields_set), ""
        ),
        "include": own_specs[0].include,
        "hardware": _with_kernels_needs(spec),
        "base": _with_nearest_origin(spec.base, specs, name),
        "vllm": spec.vllm.model_copy(update={"commit": nearest_commit(specs)}),
    }
    return Device(
        name,
        spec.model_copy(update=derived),
        chain=tuple(link.file for link in links),
        files=tuple(file for link in links for file in link.specs),
        own_patches=_patch_files_in([*own_specs, *users_specs]),
        unstripped=_added_after_stripping(specs),
        inherited_trims=inherited_trims(specs),
        own_keys=frozenset(key for adding in adding_specs for key in _keys_set_by(adding)),
        has_users_base=any(map(_names_a_base, users_specs)),
        chosen_keys=frozenset(_keys_chosen_for_base(users_links)),
        dropped_patches=_removed_patches(users_specs),
        own_system=frozenset(_system_packages(adding_specs) - _system_packages(inherited_specs)),
        takes_a_wheel=_nearest_kind_of_source(specs) == "wheel",
        parent=parent,
        remarks=tuple(_inherited_flags(users_links, spec)),
    )


def _inherited_flags(users_links: Sequence[Link], spec: Spec) -> Iterator[str]:
    """A file may have been written for a vllm-kiln in which its list replaced the parent's."""
    for table in ("serve", "smoke"):
        writers = (
            link for link in users_links if any(getattr(own, table).args for own in link.specs.values())
        )
        link = next(writers, None)
        if link is None:
            continue
        own = link.specs[link.file]
        if own.include or "remove_args" in getattr(own, table).model_fields_set:
            continue
        listed = serve_flags.split(getattr(own, table).args)
        options = serve_flags.split(getattr(spec, table).args).options
        flags = [option.flag for option in options if option not in listed.options]
        if flags:
            yield (
                f"{link.file}: {table}.args adds to the parent's flags, so it also has {', '.join(flags)}. "
                f"List any that you do not want in {table}.remove_args. An empty list there ends this note."
            )


def nearest_commit(specs: Sequence[Spec]) -> str:
    """A file that names a release leaves its parent's commit."""
    return next((spec.vllm.commit for spec in specs if spec.vllm.commit or spec.vllm.version), "")


def _nearest_kind_of_source(specs: Sequence[Spec]) -> str:
    written = [spec.vllm.source for spec in specs if "source" in spec.vllm.model_fields_set]
    return next((source for source in written if isinstance(source, str)), "")


def _patch_files_in(specs: Sequence[Spec]) -> frozenset[str]:
    """A file is listed by its absolute path, and a built-in patch by its id."""
    entries = [entry for spec in specs for entry in spec.vllm.patches]
    return frozenset(entry for entry in entries if Path(entry).is_absolute())


def _removed_patches(specs: Sequence[Spec]) -> frozenset[str]:
    return frozenset(patch_id(entry) for spec in specs for entry in spec.vllm.remove_patches)


def _added_after_stripping(specs: Sequence[Spec]) -> tuple[str, ...]:
    """The packages of the files that extend the nearest one with `trim.strip_symbols`."""
    children = takewhile(lambda spec: not spec.trim.strip_symbols, specs)
    return tuple(package_name(entry) for child in children for entry in child.python.packages)


def _keys_set_by(spec: Spec) -> Iterator[str]:
    for name in spec.model_fields_set:
        yield name
        table = getattr(spec, name)
        for key in getattr(table, "model_fields_set", ()):
            yield f"{name}.{key}"


def _names_a_base(spec: Spec) -> bool:
    return bool(spec.base.image or spec.base.arm64_image or spec.base.dockerfile)


def _keys_chosen_for_base(users_links: Sequence[Link]) -> Iterator[str]:
    """A parent of the device that names the base was written for another base."""
    for link in users_links:
        for spec in link.specs.values():
            yield from _keys_set_by(spec)
        if any(map(_names_a_base, link.specs.values())):
            return


def _system_packages(specs: Sequence[Spec]) -> set[str]:
    names: set[str] = set()
    for spec in specs:
        names.update(spec.system.packages, spec.system.apt, spec.system.dnf)
    return names


def _with_nearest_origin(base: Base, specs: Sequence[Spec], name: str) -> Base:
    """Once it is built, a Dockerfile's image is a base like any vendor's."""
    origins = [spec.base for spec in specs if spec.base.image or spec.base.dockerfile]
    if origins and origins[0].dockerfile:
        return base.model_copy(update={"image": f"vllm-kiln/base:{name}", "arm64_image": ""})
    return base.model_copy(update={"dockerfile": ""})


def _with_kernels_needs(spec: Spec) -> Hardware:
    """The host needs the least of the instruction sets that the kernels are compiled for."""
    least = [flag for name, flag in _CPU_FLAGS.items() if name in spec.kernels.instruction_sets][:1]
    flags = list(dict.fromkeys([*least, *spec.hardware.cpu_flags]))
    return spec.hardware.model_copy(update={"cpu_flags": flags})
