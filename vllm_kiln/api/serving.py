"""From an image to a running server: serve and doctor."""

import math
import shlex
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any, Literal

from vllm_kiln._util.masking import redact_arguments
from vllm_kiln._util.platforms import parse_platform
from vllm_kiln.api.options import ServeOptions
from vllm_kiln.api.planning import AnyPath, Planning
from vllm_kiln.devices.variants import as_rehearsal
from vllm_kiln.engine.connecting import connect
from vllm_kiln.engine.machine import machine_of
from vllm_kiln.engine.traits import Traits
from vllm_kiln.errors import UnavailableError, one_of
from vllm_kiln.host.fit import Finding, blockers, examine, refusal
from vllm_kiln.host.machine import Machine, this_machine
from vllm_kiln.locking.device_locks import Locker
from vllm_kiln.serving.doctor import diagnose
from vllm_kiln.serving.forms import compose_file, kubernetes_manifests, run_command
from vllm_kiln.serving.model_source import downloaded, model_source
from vllm_kiln.serving.service import Request, Service, plan_service
from vllm_kiln.serving.starting import Running, image_to_serve, start

_FORMS = ("docker", "podman", "compose", "k8s")


class Serving(Planning):
    def serve(self, device: str, model: AnyPath = "", **options: Any) -> Running:
        """Start a serving container, and leave it running once it is ready."""
        with self._explaining():
            chosen, site = ServeOptions.of(options), self._site
            is_remote, machine = False, this_machine(site.environment)
            with suppress(UnavailableError):  # A mistake in the request is named first.
                is_remote = connect(site).traits.is_remote
            request = self._request(device, str(model), chosen, elsewhere=is_remote)
            if not is_remote:
                self._service(request, machine)
            engine = connect(site)
            if not chosen.image and not engine.local(request.image):
                words = [word for folder in self._images for word in ("--images", str(folder))]
                words += ["--device", request.device.name, *["--rehearse"] * chosen.rehearse]
                remedy = f"Build it with `{site.command} {shlex.join(words)}`, or name another with --image."
                raise UnavailableError(f"{request.image} is not on this engine.", remedy)
            image, spec = image_to_serve(engine, request), request.device.spec
            if is_remote:
                self._service(request, machine := machine_of(engine, image, spec.hardware))
            request = replace(request, model=downloaded(request.model, spec.serve.user, site))
            return start(engine, plan_service(request, machine, site.environment), image, chosen.timeout)

    def serve_config(
        self, device: str, model: AnyPath, form: Literal["docker", "podman", "compose", "k8s"], **options: Any
    ) -> str:
        """What `serve` would start, as a `docker run` or `podman run` line, a Compose file or Kubernetes manifests."""
        with self._explaining():
            one_of(form, _FORMS, "form")
            chosen = ServeOptions.of(options)
            request = self._request(device, str(model), chosen, elsewhere=True, form=form)
            machine = this_machine(self._site.environment)
            service = self._service(request, machine)
            if form == "k8s":
                return kubernetes_manifests(service, chosen.memory or self._pod_memory(request), chosen.cpus)
            traits = Traits.presumed(machine, is_podman=form == "podman")
            return compose_file(service, traits) if form == "compose" else run_command(service, traits)

    def doctor(self, device: str | None = None) -> Iterator[Finding]:
        """Check the engine, disk, mirrors, cards and driver."""
        with self._explaining():
            site, catalog = self._site, self._catalog
            yield from diagnose(None if device is None else catalog.one(device), catalog, site)

    def _request(
        self, name: str, model: str, options: ServeOptions, *, elsewhere: bool, form: str | None = None
    ) -> Request:
        catalog, arguments = self._catalog, options.vllm_arguments
        redact_arguments(list(arguments))
        device = as_rehearsal(catalog.one(name), catalog) if options.rehearse else catalog.one(name)
        source = model_source(model, device.spec.serve, arguments, elsewhere=elsewhere)
        image = options.image or f"{device.repository}:latest"
        return Request(
            device,
            image,
            source,
            options.cards,
            str(options.host),
            options.port,
            arguments,
            options.allow_no_key,
            form,
        )

    def _pod_memory(self, request: Request) -> str:
        """The weights and the server must fit beside the KV cache's share. A hub's model has no known size."""
        source, weights = request.model, 0
        if source.is_own:
            lock = Locker(request.device, parse_platform(None), self._site).state().lock
            weights = sum(file.size for file in lock.model.files) if lock and lock.model else 0
        for path in source.mounts.values():
            weights += sum(it.stat().st_size for it in (path, *path.glob("*")) if it.is_file())
        return (
            f"{max(8, math.ceil((weights / 2**30 + 3) / (1 - request.device.spec.serve.kv_cache_share)))}Gi"
        )

    def _service(self, request: Request, machine: Machine) -> Service:
        """Refuse what cannot run on that machine, unless it is only to be printed."""
        device, spec, catalog = request.device, request.device.spec, self._catalog
        form = request.form
        service = plan_service(request, machine, self._site.environment)
        findings = examine(
            spec.hardware, service.wiring.cards, machine, spec.serve.user, lambda: catalog.fitting(machine)
        )
        if blockers(findings) and not form:
            raise refusal(device.name, findings)
        notes = [str(finding) for finding in findings if finding.status != "ok" and form != "k8s"]
        for note in [*notes, *service.cautions()]:
            self._progress.note(f"note: {note}")
        return service
