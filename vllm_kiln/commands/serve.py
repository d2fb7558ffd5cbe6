"""Start a serving container, or print what would be started."""

import math
import shlex
from contextlib import suppress
from dataclasses import replace

from vllm_kiln._util.masking import redact_arguments
from vllm_kiln._util.platforms import parse_platform
from vllm_kiln.commands.options import ServeOptions
from vllm_kiln.commands.workspace import Workspace
from vllm_kiln.devices.variants import as_rehearsal
from vllm_kiln.engine.connecting import connect
from vllm_kiln.engine.machine import machine_of
from vllm_kiln.engine.traits import Traits
from vllm_kiln.errors import UnavailableError, one_of
from vllm_kiln.host.fit import blockers, examine, refusal
from vllm_kiln.host.machine import Machine, this_machine
from vllm_kiln.locking.device_locks import Locker
from vllm_kiln.serving.forms import compose_file, kubernetes_manifests, run_command
from vllm_kiln.serving.model_source import download_if_needed, model_source
from vllm_kiln.serving.service import Request, Service, plan_service
from vllm_kiln.serving.starting import Running, image_to_serve, start
from vllm_kiln.site.site import Site

_FORMS = ("docker", "podman", "compose", "k8s")
_SERVER_GIB = 3
_SMALLEST_POD_GIB = 8
_CACHE_SIZE = "20Gi"


def serve(workspace: Workspace, name: str, model: str, options: ServeOptions) -> Running:
    site = workspace.site
    machine = this_machine(site.environment)
    is_remote = False
    with suppress(UnavailableError):  # A mistake in the request is named before a missing engine.
        is_remote = connect(site).traits.is_remote
    request = _request(workspace, name, model, options, elsewhere=is_remote)
    if not is_remote:
        _check_service(workspace, request, machine)
    engine = connect(site)
    if not options.image and not engine.local(request.image):
        raise _not_built_error(workspace, request, options)
    image = image_to_serve(engine, request)
    spec = request.device.spec
    if is_remote:  # Only a container can look at that machine, so this check had to wait for the image.
        machine = machine_of(engine, image, spec.hardware)
        _check_service(workspace, request, machine)
    request = replace(request, model=download_if_needed(request.model, spec.serve.user, site))
    return start(engine, plan_service(request, machine, site.environment), image, options.timeout)


def serve_config(workspace: Workspace, name: str, model: str, form: str, options: ServeOptions) -> str:
    one_of(form, _FORMS, "form")
    request = _request(workspace, name, model, options, elsewhere=True, form=form)
    machine = this_machine(workspace.site.environment)
    service = _check_service(workspace, request, machine)
    if form == "k8s":
        memory = options.memory or _pod_memory(request, workspace.site)
        cache_size = _cache_size(request, options)
        if cache_size:
            workspace.progress.note(
                f"note: A claim of {cache_size} keeps the compile caches. It needs a default StorageClass, "
                "and serves one node. To do without it, add --cache-size 0."
            )
        return kubernetes_manifests(service, memory, options.cpus, cache_size)
    traits = Traits.presumed(machine, is_podman=form == "podman")
    return compose_file(service, traits) if form == "compose" else run_command(service, traits)


def _request(
    workspace: Workspace,
    name: str,
    model: str,
    options: ServeOptions,
    *,
    elsewhere: bool,
    form: str | None = None,
) -> Request:
    catalog = workspace.catalog
    redact_arguments(list(options.vllm_arguments))
    device = catalog.one(name)
    if options.rehearse:
        device = as_rehearsal(device, catalog)
    return Request(
        device,
        options.image or f"{device.repository}:latest",
        model_source(model, device.spec.serve, options.vllm_arguments, elsewhere=elsewhere),
        options.cards,
        str(options.host),
        options.port,
        options.vllm_arguments,
        options.allow_no_key,
        form,
    )


def _not_built_error(workspace: Workspace, request: Request, options: ServeOptions) -> UnavailableError:
    words = []
    for folder in workspace.images:
        words += ["--images", str(folder)]
    words += ["--device", request.device.name]
    if options.rehearse:
        words.append("--rehearse")
    remedy = f"Build it with `{workspace.site.command} {shlex.join(words)}`, or name another with --image."
    return UnavailableError(f"{request.image} is not on this engine.", remedy)


def _cache_size(request: Request, options: ServeOptions) -> str:
    """Empty for no claim. The portable kernels compile nothing."""
    default = "0" if request.device.spec.serve.portable else _CACHE_SIZE
    size = options.cache_size or default
    return "" if size == "0" else size


def _pod_memory(request: Request, site: Site) -> str:
    """The weights and the server must fit beside the KV cache's share. A hub's model has no known size."""
    weights = 0
    if request.model.is_own:
        lock = Locker(request.device, parse_platform(None), site).state().lock
        if lock and lock.model:
            weights += sum(file.size for file in lock.model.files)
    for path in request.model.mounts.values():
        weights += sum(file.stat().st_size for file in (path, *path.glob("*")) if file.is_file())
    needed_gib = (weights / 2**30 + _SERVER_GIB) / (1 - request.device.spec.serve.kv_cache_share)
    return f"{max(_SMALLEST_POD_GIB, math.ceil(needed_gib))}Gi"


def _check_service(workspace: Workspace, request: Request, machine: Machine) -> Service:
    """Refuse what cannot run on that machine, unless it is only to be printed."""
    spec = request.device.spec
    catalog = workspace.catalog
    service = plan_service(request, machine, workspace.site.environment)
    findings = examine(
        spec.hardware, service.wiring.cards, machine, spec.serve.user, lambda: catalog.fitting(machine)
    )
    if blockers(findings) and not request.form:
        raise refusal(request.device.name, findings)
    notes = [str(finding) for finding in findings if finding.status != "ok" and request.form != "k8s"]
    for note in [*notes, *service.cautions()]:
        workspace.progress.note(f"note: {note}")
    return service
