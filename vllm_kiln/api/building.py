"""From a plan to an image and its evidence: build and smoke. Whatever can be known first is checked first."""

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from vllm_kiln._util.masking import redact, redact_arguments
from vllm_kiln.api.judging import judged
from vllm_kiln.api.offline import Offline
from vllm_kiln.api.options import BuildOptions, SmokeTestOptions
from vllm_kiln.api.publishing import Destination
from vllm_kiln.building.builder import Built, build_image
from vllm_kiln.building.downloads import standalone_context
from vllm_kiln.building.hotfix import hotfix_plan, read_release
from vllm_kiln.building.labels import source_date
from vllm_kiln.building.manifest import Manifest
from vllm_kiln.building.preparing import prepare, resolve_for_build
from vllm_kiln.ci.this_job import this_run, this_source
from vllm_kiln.devices.catalog import Device
from vllm_kiln.downloads.models import fetch_model
from vllm_kiln.engine.builders import Builder, asked_builder, buildx_builder
from vllm_kiln.engine.client import Engine, Image
from vllm_kiln.engine.connecting import connect
from vllm_kiln.engine.machine import visible_machine
from vllm_kiln.engine.transfers import pull_image
from vllm_kiln.errors import KilnError, PublishError, SmokeError, UnavailableError, UsageError
from vllm_kiln.evidence.records import Evidence, not_built
from vllm_kiln.locking.device_locks import LockState
from vllm_kiln.locking.lock_file import Lock
from vllm_kiln.locking.pins import MissingBaseError
from vllm_kiln.patching.ahead import check_before_build
from vllm_kiln.planning.context import write_context
from vllm_kiln.planning.input_hash import current_input_hash
from vllm_kiln.planning.plan import Plan
from vllm_kiln.planning.team_files import MODEL_FOLDER
from vllm_kiln.proving.history import History, LastBuild
from vllm_kiln.proving.placement import place
from vllm_kiln.proving.prove import Proof, prove
from vllm_kiln.publishing import attestations
from vllm_kiln.publishing.gate import rehearsal_error, sbom_of
from vllm_kiln.publishing.published import SBOM, attach_evidence, fetch_published
from vllm_kiln.publishing.registry_tags import image_to_test
from vllm_kiln.publishing.releases import Release
from vllm_kiln.registry.attachments import attach
from vllm_kiln.registry.references import names_a_registry, parse_image


class Building(Offline):
    def build(self, device: str | Plan | None = None, **options: Any) -> Evidence:
        """Lock, build, audit and smoke-test a device; with `push`, publish it too."""
        with self._explaining():
            chosen = self._for_the_engine(BuildOptions.of(options))
            if chosen.offline:
                *_, last = self._build_offline([device] if device else [], BuildOptions.of(options))
            elif device:
                *_, last = self._build_each([self._plan(device, chosen)], chosen)
            else:
                raise UsageError("Name a device to build.")
        if isinstance(last, KilnError):
            raise last
        return last.images[0] if isinstance(last, Release) else last

    def build_all(self, *selectors: str, **options: Any) -> Iterator[Evidence | Release | KilnError]:
        """Yield each device's evidence or error and, with `push`, its release or error. No failure stops the rest."""
        with self._explaining():
            chosen = self._for_the_engine(BuildOptions.of(options))
            if chosen.offline:
                yield from self._build_offline(selectors, BuildOptions.of(options))
            else:
                yield from self._build_each(self._plans(selectors or ["all"], chosen), chosen)

    def dry_run(self, *selectors: str, **options: Any) -> list[tuple[Plan, LockState]]:
        """Check all that `build` can know with no engine, and change nothing."""
        with self._explaining():
            chosen, found = BuildOptions.of(options), []
            if chosen.offline:
                raise UsageError(
                    "--dry-run changes nothing, and --offline must unpack its archive.", "Drop one."
                )
            plans = self._plans(selectors or ["all"], chosen)
            self._destination(plans, chosen)
            for plan in plans:
                locker = plan.locker(self._site)
                if not (state := locker.state()).is_fresh and chosen.is_locked(plan.device, self._site):
                    raise locker.stale_error(state)
                if not state.is_fresh:
                    locker.check_indexes()
                if not chosen.hotfix_of:
                    check_before_build(locker, current_input_hash(plan.inputs, self._site))
                found.append((plan, state))
            return found

    def smoke(self, image: str, **options: Any) -> Evidence:
        """Audit and smoke-test an image. With `attach`, add the evidence to it in its registry."""
        with self._explaining():
            chosen = SmokeTestOptions.of(options)
            if not chosen.attach and (chosen.sign_key or chosen.sign_keyless):
                raise UsageError("Only attached evidence is signed.", "Add --attach.")
            redact_arguments(list(chosen.vllm_arguments))
            device = self._catalog.one(chosen.device) if chosen.device else None
            chosen.team_checks()  # A bad file is refused before the image is fetched.
            login, engine = chosen.login(), connect(self._site)
            self._progress.timings.clear()
            if chosen.attach:
                proof = self._proved_and_attached(engine, image, chosen, device)
            else:
                proof = prove(engine, image_to_test(engine, image, login), chosen, device=device)
                proof = judged(engine, proof, require=chosen.require, waiver=chosen.waive)
                chosen.save_report([proof.evidence])
            if proof.error:
                raise proof.error
            return proof.evidence

    def image(self, reference: str) -> Image | None:
        """That image, if the engine has it."""
        with self._explaining():
            return connect(self._site).local(reference)

    def _for_the_engine(self, options: BuildOptions) -> BuildOptions:
        """A remote engine may have another architecture. A fault in the device file is named before one of its own."""
        with suppress(UnavailableError):
            return options.model_copy(update={"platform": options.platform or connect(self._site).platform})
        return options

    def _destination(self, plans: Sequence[Plan], options: BuildOptions) -> Destination | None:
        if options.push is None:
            return None
        destination = Destination(options.push, options, self._site, self._policy)
        for plan in plans:
            destination.check(plan.device)
        return destination

    def _build_offline(
        self, selectors: Sequence[str | Plan], options: BuildOptions
    ) -> Iterator[Evidence | Release | KilnError]:
        with self._from_archive(selectors, options) as (kiln, plan, settled):
            yield from kiln._build_each([plan], settled)

    def _build_each(
        self, plans: Sequence[Plan], options: BuildOptions
    ) -> Iterator[Evidence | Release | KilnError]:
        redact_arguments(list(options.vllm_arguments))
        source_date(self._site.environment)
        destination, engine = self._destination(plans, options), connect(self._site)
        if options.wants_buildx:
            builder: Builder | None = buildx_builder(
                engine, options.builder, options.cache_from, options.cache_to
            )
        else:
            builder = asked_builder(engine, options.engine)
        if destination:
            destination.repository.check_writable()
        # Each build counts as failed until it ends, so that a killed one leaves no older image to be published.
        images = [self._not_built(plan, "it was interrupted, or still runs") for plan in plans]
        if options.report and options.report.is_file():
            options.save_report(images)
        for number, plan in enumerate(plans):
            try:
                with self._explaining():
                    images[number] = self._build_and_prove(engine, plan, builder, options)
                options.save_report(images)
                yield images[number]
                if destination:
                    with self._explaining():
                        released = destination.push(engine, images[number])
                    images[number] = released.images[0]
                    options.save_report(images)
                    yield released
            except KilnError as error:
                if error.evidence and error.evidence.scan:
                    images[number] = images[number].but(scan=error.evidence.scan)
                    options.save_report(images)
                elif not images[number].id:
                    error.evidence = error.evidence or self._not_built(plan, error.problem.splitlines()[0])
                    images[number] = error.evidence
                    options.save_report(images)
                yield error

    def _not_built(self, plan: Plan, reason: str) -> Evidence:
        evidence = not_built(plan.device.name, reason, rehearsal=plan.device.rehearsal)
        History(self._site.cache).remember_build(plan.device, LastBuild(evidence=evidence))
        return evidence

    def _build_and_prove(
        self, engine: Engine, plan: Plan, builder: Builder | None, options: BuildOptions
    ) -> Evidence:
        self._progress.timings.clear()
        build, error = self._proved(engine, plan, builder, options)
        if error:
            History(self._site.cache).remember_build(plan.device, build)
            raise error
        self._make_last_build(engine, plan.device, build)
        return build.evidence

    def _proved(
        self,
        engine: Engine,
        plan: Plan,
        builder: Builder | None,
        options: BuildOptions,
        lock: Lock | None = None,
    ) -> tuple[LastBuild, KilnError | None]:
        """Build and test. A `lock` takes the place of the device's own, and its patches count as checked."""
        source = this_source(plan.device.file.parent, self._site)
        try:
            built, inputs = self._built(engine, plan, builder, options, lock)
        except MissingBaseError as error:
            raise self._how_to_supply_the_base(error, plan) from None
        proof = prove(engine, built.image, None if options.no_smoke else options, reuse=not options.no_cache)
        # A hotfix is not what these inputs would build, so it must not take their candidate's tag.
        evidence = proof.evidence.but(inputs="" if options.hotfix_of else inputs, layers=built.layers)
        programs = {
            "engine": str(replace(engine.traits, is_remote=False)),
            "builder": builder.name if builder else "vllm-kiln",
        }
        evidence = evidence.but(run=this_run(self._site.environment, programs), source=source)
        proof = judged(
            engine, replace(proof, evidence=evidence), require=options.require, waiver=options.waive
        )
        return _last_build(proof.evidence, inputs, plan, options), proof.error

    def _make_last_build(self, engine: Engine, device: Device, build: LastBuild) -> None:
        """A build that ended with no error becomes what `latest` names, and what `publish` takes."""
        engine.tag(build.evidence.id, f"{device.repository}:latest")
        History(self._site.cache).remember_build(device, build)

    def _built(
        self, engine: Engine, plan: Plan, builder: Builder | None, options: BuildOptions, given: Lock | None
    ) -> tuple[Built, str]:
        """The image, and the hash of its inputs."""
        site = self._site
        locked = options.is_locked(plan.device, site)
        if options.hotfix_of:
            released = read_release(engine, self._release_image(engine, plan, options))
            hotfix = hotfix_plan(plan, released, site, locked=locked)
            self._check_smoke_test(engine, plan, options)
            # BuildKit would look a name with a digest up in its registry.
            name = engine.tag(released.image.id, f"vllm-kiln/layer:released-{released.image.id[7:19]}")
            root = replace(released.image, reference=name)
            built = build_image(engine, hotfix, root, builder=builder, no_cache=options.no_cache)
            return built, current_input_hash(plan.inputs, site)
        resolved = resolve_for_build(
            engine, plan, locked=locked, builder=options.engine, no_cache=options.no_cache, lock=given
        )
        if not given:
            check_before_build(plan.locker(site), resolved.input_hash, fetches=True)
        self._check_smoke_test(engine, plan, options)
        prepared = prepare(engine, resolved, locked=locked, no_cache=options.no_cache)
        built = build_image(engine, prepared.plan, prepared.root, builder=builder, no_cache=options.no_cache)
        return built, prepared.input_hash

    def _check_smoke_test(self, engine: Engine, plan: Plan, options: BuildOptions) -> None:
        """A mistyped model, flag or card should not cost a build."""
        if options.no_smoke:
            return
        document, model = plan.inputs.document, options.model
        manifest = Manifest.model_validate_json(json.dumps(document))  # Its dates are text, as in any JSON.
        own = document["spec"]["serve"]["model"]
        options.team_checks()
        if machine := visible_machine(engine, manifest.spec.hardware):
            placement = place(manifest, options, machine)
            model = model or placement.own_model(manifest)
            if options.require == "device" and placement.level != "device":
                raise SmokeError(
                    f"`device` is required, and this host cannot give that evidence. {placement.limited_by}".strip(),
                    "Build on a host with the accelerator, or drop --require device.",
                )
        if not own or options.model not in ("", own, MODEL_FOLDER):
            fetch_model(model or manifest.spec.smoke.model, self._site)

    def _release_image(self, engine: Engine, plan: Plan, options: BuildOptions) -> Image:
        name, platform = options.hotfix_of, str(plan.platform)
        if not names_a_registry(name) or not self._site.settings.may_pull:
            return engine.local(name) or pull_image(engine, name, platform)
        reference = parse_image(name)
        try:
            return fetch_published(engine, options.repository(reference, self._site), reference, platform)[1]
        except PublishError as error:
            raise UnavailableError(error.problem, error.remedy) from None

    def _how_to_supply_the_base(self, error: MissingBaseError, plan: Plan) -> UnavailableError:
        device, folder = plan.device, self._site.cache.folder("rendered", plan.device.name)
        write_context(standalone_context(plan, plan.locker(self._site).state(), self._site), folder)
        command = f"{self._site.command} --device {device.name}"
        lines = [
            error.remedy if device.overridden else device.spec.base.obtain or error.remedy,
            f"Its Dockerfile is rendered: {folder / 'Dockerfile'}",
            f"Supply the base, as an image or a saved .tar or .tar.gz: {command} --base-image REF",
            device.spec.rehearsal.stand_in
            and f"Or try the recipe on a stand-in, with no card: {command} --rehearse",
        ]
        return UnavailableError(
            f"{device.name} needs its base image. {error.problem}", "\n".join(filter(None, lines))
        )

    def _proved_and_attached(
        self, engine: Engine, name: str, options: SmokeTestOptions, device: Device | None
    ) -> Proof:
        if not names_a_registry(name) and "@" not in name:
            raise UsageError(
                f"--attach needs an image in a registry, and {name} names none.",
                "Give --image HOST/PATH@DIGEST, as `publish` printed it.",
            )
        reference, signer = parse_image(name), options.signer(self._site)
        repository = options.repository(reference, self._site)
        repository.check_writable()
        manifest, image = fetch_published(engine, repository, reference)
        proof = prove(engine, image, options, device=device)
        proof = judged(engine, proof, require=options.require, waiver=options.waive)
        options.save_report([proof.evidence])
        try:
            if proof.evidence.rehearsal:
                raise rehearsal_error(name)
            # This machine's failures are attached first: they are what keeps the candidate from being promoted.
            verdict = History(self._site.cache).verdict(image.id)
            # No `publish` has attached what `verify` also asks for.
            sbom = None if proof.evidence.built_by_kiln else sbom_of(engine, image, device)
            with self._progress.step(f"Attach the evidence to {repository.name}@{manifest.digest}", "attach"):
                digests = [attach_evidence(repository, manifest, failure) for failure in verdict.unanswered]
                if verdict.damaged:
                    raise verdict.damaged[0]
                digests.append(attach_evidence(repository, manifest, proof.evidence.but(held="")))
                digests += [attach(repository, manifest, SBOM, sbom, image.created)] if sbom else []
                if signer:
                    signer.sign(repository, dict.fromkeys(digests))
                if signer and sbom:
                    statement = attestations.of_sbom(manifest.digest, sbom)
                    for undone in signer.sign_image(repository, manifest, [statement]):
                        self._progress.note(f"warning: {undone}")
        except KilnError as error:
            error.evidence = proof.evidence
            raise
        evidence = proof.evidence.at(repository.name, manifest.digest)
        options.save_report([evidence])
        return replace(proof, evidence=evidence)


def _last_build(evidence: Evidence, inputs: str, plan: Plan, options: BuildOptions) -> LastBuild:
    """With what took the place of the device file's base and vLLM, in a form that works from any folder."""
    device = plan.device
    source = os.path.expanduser(options.vllm_source)
    is_changed_by_plan = device.overridden and not (options.vllm_source or options.base_image)
    if is_changed_by_plan and device.spec.vllm.tree:
        source = device.spec.vllm.tree.path
    return LastBuild(
        evidence=evidence,
        inputs=inputs,
        base_image=plan.base_image if device.base_given else "",
        vllm_source=os.path.abspath(source) if os.path.exists(source) else redact(source),
        source_pin=device.source_pin if is_changed_by_plan else "",
    )
