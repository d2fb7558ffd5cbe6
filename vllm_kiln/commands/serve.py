"""Start a serving container, or print what would be started."""

import math
from contextlib import suppress
from dataclasses import replace

from vllm_kiln._util.masking import redact_arguments
from vllm_kiln._util.platforms import parse_platform
from vllm_kiln.commands.credentials import login_of
from vllm_kiln.commands.inner_loop import chosen_device, image_to_run
from vllm_kiln.commands.options import ServeOptions
from vllm_kiln.commands.workspace import Workspace
from vllm_kiln.engine.connecting import connect
from vllm_kiln.engine.machine import machine_of
from vllm_kiln.engine.traits import Traits
from vllm_kiln.errors import UnavailableError, UsageError, one_of
from vllm_kiln.host.fit import blockers, examine, refusal
from vllm_kiln.host.machine import Machine, this_machine
from vllm_kiln.locking.device_locks import Locker
from vllm_kiln.serving.arguments import read_arguments
from vllm_kiln.serving.forms import compose_file, run_command
from vllm_kiln.serving.kubernetes import Workload
from vllm_kiln.serving.model_source import download_if_needed, model_source
from vllm_kiln.serving.pinning import pinned
from vllm_kiln.serving.service import Request, Service, plan_service
from vllm_kiln.serving.starting import Running, check_image, start, stop_earlier
from vllm_kiln.site.site import Site

_FORMS = ("docker", "podman", "compose", "k8s")
_SERVER_GIB = 3
_SMALLEST_POD_GIB = 8
_CACHE_SIZE = "20Gi"
_ONLY_FOR_FORMS = {"name": ("k8s", "compose"), "namespace": ("k8s",), "replicas": ("k8s",), "group": ("k8s",)}


def serve(workspace: Workspace, name: str, model: str, options: ServeOptions) -> Running:
    _refuse_unused(options, form=None)
    site = workspace.site
    machine = this_machine(site.environment)
    is_remote = False
    with suppress(UnavailableError):  # A mistake in the request is named before a missing engine.
        is_remote = connect(site).traits.is_remote
    request = _request(workspace, name, model, options, elsewhere=is_remote)
    if not is_remote:
        _check_service(workspace, request, machine)
    engine = connect(site)
    image = image_to_run(workspace, engine, request.device, options)
    check_image(engine, image, request)
    spec = request.device.spec
    if is_remote:  # Only a container can look at that machine, so this check had to wait for the image.
        machine = machine_of(engine, image, spec.hardware)
        _check_service(workspace, request, machine)
    request = replace(request, model=download_if_needed(request.model, spec.serve.user, site))
    if options.build:
        stop_earlier(engine, request)
    return start(engine, plan_service(request, machine, site.environment), image, options.timeout)


def serve_config(workspace: Workspace, name: str, model: str, form: str, options: ServeOptions) -> str:
    one_of(form, _FORMS, "form")
    _refuse_unused(options, form)
    request = _request(workspace, name, model, options, elsewhere=True, form=form)
    machine = this_machine(workspace.site.environment)
    service = _check_service(workspace, request, machine)
    if form == "k8s":
        return _manifests(workspace, service, options)
    traits = Traits.presumed(machine, is_podman=form == "podman")
    return compose_file(service, traits) if form == "compose" else run_command(service, traits)


def _refuse_unused(options: ServeOptions, form: str | None) -> None:
    if form and options.build:
        raise UsageError("--print starts nothing, so --build does not go with it.", "Drop one.")
    for name, forms in _ONLY_FOR_FORMS.items():
        if form not in forms and getattr(options, name) != ServeOptions.model_fields[name].default:
            raise UsageError(
                f"--{name} goes only with --print {' or '.join(forms)}.", "Add that, or drop it."
            )


def _manifests(workspace: Workspace, service: Service, options: ServeOptions) -> str:
    request = service.request
    workload = Workload(
        service,
        pinned(request.image, workspace.site, login_of(options)),
        namespace=options.namespace,
        replicas=options.replicas,
        memory=options.memory or _pod_memory(request, workspace.site),
        cpus=options.cpus,
        cache_size=_cache_size(request, options),
        groups=options.group,
    )
    for caution in workload.cautions():
        workspace.progress.note(f"note: {caution}")
    return workload.manifests()


def _request(
    workspace: Workspace,
    name: str,
    model: str,
    options: ServeOptions,
    *,
    elsewhere: bool,
    form: str | None = None,
) -> Request:
    redact_arguments(list(options.vllm_arguments))
    device = chosen_device(workspace, name, options)
    arguments = read_arguments(device.spec, options.vllm_arguments)
    return Request(
        device,
        options.image or f"{device.repository}:latest",
        model_source(model, device.spec.serve, arguments.effective, elsewhere=elsewhere),
        options.cards,
        str(options.host),
        options.port,
        arguments,
        options.allow_no_key,
        form,
        options.name,
    )


def _cache_size(request: Request, options: ServeOptions) -> str:
    """Empty for no claim. The portable kernels compile nothing, and few volumes serve several nodes."""
    default = "0" if request.device.spec.serve.portable or options.replicas > 1 else _CACHE_SIZE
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
