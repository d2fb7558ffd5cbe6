"""From an image to a running server: serve and doctor."""

import shlex
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, Literal

from vllm_kiln._util.masking import redact_arguments
from vllm_kiln.api.options import ServeOptions
from vllm_kiln.api.planning import AnyPath, Planning
from vllm_kiln.devices.variants import as_rehearsal
from vllm_kiln.engine.client import connect
from vllm_kiln.errors import UnavailableError, one_of
from vllm_kiln.host.fit import Finding, blockers, examine, refusal
from vllm_kiln.host.machine import this_machine
from vllm_kiln.serving.doctor import diagnose
from vllm_kiln.serving.forms import compose_file, kubernetes_manifests, run_command
from vllm_kiln.serving.model_source import downloaded, model_source
from vllm_kiln.serving.service import Request, Service, plan_service
from vllm_kiln.serving.starting import Running, image_to_serve, start

_FORMS = {"docker": run_command, "compose": compose_file, "k8s": kubernetes_manifests}


class Serving(Planning):
    def serve(self, device: str, model: AnyPath, **options: Any) -> Running:
        """Start a serving container, and leave it running once it is ready."""
        with self._explaining():
            chosen, site = ServeOptions.of(options), self._site
            request, engine = self._service(device, str(model), chosen, None).request, connect(site)
            if not chosen.image and not engine.local(request.image):
                words = [word for folder in self._images for word in ("--images", str(folder))]
                words += ["--device", request.device.name, *["--rehearse"] * chosen.rehearse]
                remedy = f"Build it with `{site.command} {shlex.join(words)}`, or name another with --image."
                raise UnavailableError(f"{request.image} is not on this engine.", remedy)
            image = image_to_serve(engine, request)
            request = replace(request, model=downloaded(request.model, request.device.spec.serve.user, site))
            service = plan_service(request, this_machine(site.environment), site.environment)
            return start(engine, service, image, chosen.timeout)

    def serve_config(
        self, device: str, model: AnyPath, form: Literal["docker", "compose", "k8s"], **options: Any
    ) -> str:
        """What `serve` would start, as a `docker run` line, a Compose file or Kubernetes manifests."""
        with self._explaining():
            return _FORMS[one_of(form, _FORMS, "form")](
                self._service(device, str(model), ServeOptions.of(options), form)
            )

    def doctor(self, device: str | None = None) -> Iterator[Finding]:
        """Check the engine, disk, mirrors, cards and driver."""
        with self._explaining():
            site, catalog = self._site, self._catalog
            yield from diagnose(None if device is None else catalog.one(device), catalog, site)

    def _service(self, name: str, model: str, options: ServeOptions, form: str | None) -> Service:
        environment, catalog, arguments = self._site.environment, self._catalog, options.vllm_arguments
        redact_arguments(list(arguments))
        device = as_rehearsal(catalog.one(name), catalog) if options.rehearse else catalog.one(name)
        spec, machine, image = (
            device.spec,
            this_machine(environment),
            options.image or f"{device.repository}:latest",
        )
        source = model_source(model, spec.serve, arguments, elsewhere=bool(form))
        request = Request(device, image, source, options.cards, str(options.host), options.port, arguments)
        service = plan_service(request, machine, environment)
        findings = examine(
            spec.hardware, service.wiring.cards, machine, spec.serve.user, lambda: catalog.fitting(machine)
        )
        if blockers(findings) and not form:
            raise refusal(device.name, findings)
        notes = [str(finding) for finding in findings if finding.status != "ok" and form != "k8s"]
        for note in [*notes, *service.cautions(form)]:
            self._progress.note(f"note: {note}")
        return service
