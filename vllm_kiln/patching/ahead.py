"""Refuse now what a build, or the server in its image, would refuse minutes later."""

import textwrap

from vllm_kiln.devices.device import Device
from vllm_kiln.devices.reading import read_spec
from vllm_kiln.errors import BuildError, UnavailableError, UsageError
from vllm_kiln.locking.device_locks import Locker
from vllm_kiln.patching.checking import PatchCheck, PatchFinding, how_to_settle
from vllm_kiln.patching.flags import declared_flags, mistake_in_form, mistake_in_name, users_options
from vllm_kiln.patching.portable import portable_fit
from vllm_kiln.patching.releases import Releases


def check_before_build(locker: Locker, inputs: str, *, fetches: bool = False) -> None:
    """A pass is remembered by the build's `inputs`. With `fetches`, vLLM's wheel is downloaded for the check."""
    locker.device.refuse_lost_patches()
    passed = locker.site.cache.folder("patches-fit") / inputs
    if passed.exists():
        return
    _check_ranges(locker)
    locker.check_extras(locker.state())
    if all([_check_flags(locker), _check_patches(locker, fetches=fetches), check_portable(locker)]):
        passed.touch()


def _check_flags(locker: Locker) -> bool:
    """Return whether they could all be checked."""
    device = locker.device
    options = users_options(device)
    mistakes = [(place, mistake_in_form(option)) for place, option in options]
    _refuse(mistakes, "")
    if not options:
        return True
    try:
        declared = declared_flags(PatchCheck(locker, only_vllm=True).own_vllm())
    except (UnavailableError, UsageError) as error:
        locker.site.progress.note(f"The flags of {device.name} cannot be checked ahead. {error.problem}")
        return False
    if declared:
        mistakes = [(place, mistake_in_name(option, declared, device)) for place, option in options]
        _refuse(mistakes, "If a plugin or the vendor adds that flag, list it in serve.extra_flags.")
    return True


def _refuse(mistakes: list[tuple[str, str]], remedy: str) -> None:
    lines = [f"{place}: {mistake}" for place, mistake in mistakes if mistake]
    if lines:
        raise UsageError("\n".join(dict.fromkeys(lines)), remedy)


def check_portable(locker: Locker) -> bool:
    """Return whether there is nothing to warn of."""
    device = locker.device
    spec = device.spec
    note = locker.site.progress.note
    if not (spec.serve.portable and _is_users_choice(device)):
        return True
    try:
        fit = portable_fit(PatchCheck(locker, only_vllm=True).own_vllm())
    except (UnavailableError, UsageError):
        return False  # Locking needs the same release, and says what is wrong.
    if fit is None:
        return True
    for doubt in fit.doubts:
        note(f"warning: {doubt}, which the portable kernels lack. A request that reaches it will fail.")
    if error := fit.error(spec.vllm.version):
        has_own_diffs = not set(device.own_patches).isdisjoint(device.source_patches)
        if not (spec.template or spec.steps or spec.files or has_own_diffs):
            raise BuildError(f"{device.file}: {error.problem}", error.remedy)
        note(f"warning: {error.problem}\nThe image will not start, unless the device itself changes that.")
    return not (fit.doubts or error)


def _check_ranges(locker: Locker) -> None:
    """No step or vendor's base can bring a patch back into range: the build goes by `vllm.version`."""
    device = locker.device
    if not device.own_patches:
        return
    if failing := PatchCheck(locker, only_vllm=True).out_of_range():
        raise _misfit(device, failing)


def _misfit(device: Device, failing: list[PatchFinding]) -> BuildError:
    details = "".join(textwrap.indent(f"\n{found.id}: {found.detail}", "  ") for found in failing)
    return BuildError(
        f"{device.file}: these patches do not fit vLLM {device.spec.vllm.version}:{details}",
        how_to_settle(device, [found.id for found in failing]),
    )


def _check_patches(locker: Locker, *, fetches: bool) -> bool:
    """Only the very files that the build patches can show that a patch fits."""
    device = locker.device
    site = locker.site
    spec = device.spec
    if not (spec.vllm.patches and _is_users_choice(device)):
        return True
    try:
        if spec.vllm.source == "wheel":
            state = locker.state()
            if not (fetches and state.is_fresh and state.lock and state.lock.vllm):
                return False
            Releases(site).locked("vllm", state.lock.vllm)
        findings = PatchCheck(locker, only_vllm=True).against_releases({}).patches
    except (UnavailableError, UsageError) as error:
        site.progress.note(f"The patches of {device.name} cannot be checked ahead. {error.problem}")
        return False
    failing = [found for found in findings if found.fails_build]
    if not failing:
        return True
    misfit = _misfit(device, failing)
    if not (spec.template or spec.steps or spec.files):
        raise misfit
    site.progress.note(
        f"warning: {misfit.problem}\nThe build will fail, unless a step or a template changes vLLM first."
    )
    return False


def _is_users_choice(device: Device) -> bool:
    """A built-in device's own vLLM and patches were checked before it was released."""
    keys = {key for file in device.users_files for key in read_spec(file)[0].vllm.model_fields_set}
    is_changed = device.overridden or bool(keys & {"version", "commit", "source", "patches"})
    return is_changed and device.spec.vllm.source != "base"
