"""Compare a tested image with the one that it is to replace, and put the result into its evidence.

`publishing/comparisons.py` then decides whether the image may be released. Every build makes a gate and few use it, so
the code that compares and the registry's client are imported where they are needed.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from vllm_kiln.building.manifest import read_manifest
from vllm_kiln.commands.options import (
    AcceptingOptions,
    AgainstOptions,
    BuildOptions,
    RegistryOptions,
    ReleasingOptions,
    SmokeTestOptions,
)
from vllm_kiln.commands.workspace import Workspace
from vllm_kiln.devices.device import Device
from vllm_kiln.devices.schema import Compare
from vllm_kiln.engine.client import Engine, Image
from vllm_kiln.engine.loading import config_digest
from vllm_kiln.errors import KilnError, UsageError
from vllm_kiln.evidence.acceptances import comparison_error, with_acceptances
from vllm_kiln.evidence.comparisons import LATEST, NOT_COMPARED, Comparison, Side, not_compared
from vllm_kiln.evidence.records import Evidence
from vllm_kiln.proving.history import History
from vllm_kiln.proving.placement import SmokeOptions

if TYPE_CHECKING:
    from vllm_kiln.commands.compare import Terms
    from vllm_kiln.registry.repository import Repository

# A server of a comparison waits for two others, and its model may be a large one.
_LEAST_TIMEOUT = 1800


@dataclass(frozen=True)
class ComparisonGate:
    """`options` are those of any command that has a gate. `repository` is where `latest` is looked up."""

    workspace: Workspace
    options: AcceptingOptions
    repository: Repository | None = None
    _finished: dict[str, list[Comparison]] = field(default_factory=dict)
    """By the image's id. A build asks before it moves the local `latest` tag, and its push asks again."""
    _old_images: dict[str, Image] = field(default_factory=dict)

    def check(self, device: Device | None) -> None:
        """Refuse now what would be refused after a long build."""
        settings = device.spec.compare if device else Compare()
        typed = self._typed
        if typed.against == LATEST and self.repository is None:
            raise UsageError(
                "--against latest means the last release in a repository, and none is given.",
                "Name the old image. Or add --push REPO to `build`, or --attach to `smoke`.",
            )
        if typed.prompts and not (typed.against or settings.against) and device:
            raise UsageError("--prompts is for a comparison.", "Add --against REF.")
        if typed.prompts or (settings.prompts and settings.against):
            self.terms(settings)

    def find_typed_image(self, engine: Engine) -> None:
        """Call this before a build, which changes what a device's name and its local `latest` tag mean."""
        name = self._typed.against
        if name not in ("", LATEST):
            from vllm_kiln.commands.compare import find_image

            is_device = self.workspace.find_device(name) is not None
            image = (
                find_image(self.workspace, engine, name, None) if is_device else self._old_image(engine, name)
            )
            self._old_images[name] = image

    def add_comparisons(self, engine: Engine, evidence: Evidence, *, only_typed: bool = False) -> Evidence:
        """With `only_typed`, the comparison that the device asks for is left to a later command."""
        if evidence.id not in self._finished:
            wanted = [self._typed.against] if only_typed else [self._typed.against, evidence.compares_with]
            self._finished[evidence.id] = self._run_and_remember(engine, evidence, list(filter(None, wanted)))
        return evidence.but(comparisons=self._finished[evidence.id])

    def _run_and_remember(self, engine: Engine, evidence: Evidence, wanted: list[str]) -> list[Comparison]:
        history = History(self.workspace.cache)
        known = history.verdict(evidence.id, also=[evidence]).best or evidence
        comparisons = {entry.test: entry for entry in known.comparisons}
        for against in dict.fromkeys(wanted):
            if against == LATEST and self.repository is None:
                self.workspace.progress.note(
                    f"{evidence.device} will be compared with its last release at its push."
                )
            elif comparison := self._compare(engine, evidence, against, comparisons):
                comparisons[comparison.test] = comparison
        accepted = [self.accepting(entry, evidence) for entry in comparisons.values()]
        if accepted != known.comparisons:
            history.remember(known.but(comparisons=accepted).without_team_texts())
        return accepted

    def accepting(self, comparison: Comparison, evidence: Evidence) -> Comparison:
        device = self.workspace.find_device(evidence.device)
        written = [entry.model_dump() for entry in device.spec.compare.accept] if device else []
        return with_acceptances(comparison, self.options.accept_change, written)

    def terms(self, settings: Compare) -> Terms:
        from vllm_kiln.commands.compare import Terms, prompts_in

        test = self.options if isinstance(self.options, SmokeOptions) else SmokeOptions()
        options = SmokeOptions(
            model=settings.model or test.model,
            timeout=max(test.timeout, _LEAST_TIMEOUT),
            cards=test.cards,
            vllm_arguments=test.vllm_arguments,
        )
        no_weights = (
            isinstance(self.options, SmokeTestOptions) and self.options.no_weights and not settings.model
        )
        return Terms(options, prompts_in(self._typed.prompts or settings.prompts), no_weights)

    @property
    def _typed(self) -> AgainstOptions:
        return self.options if isinstance(self.options, AgainstOptions) else AgainstOptions()

    def _compare(
        self, engine: Engine, evidence: Evidence, against: str, earlier: Mapping[str, Comparison]
    ) -> Comparison | None:
        """None if the image is the last release itself."""
        from vllm_kiln.commands.compare import prepare_match
        from vllm_kiln.publishing.comparisons import last_release

        image = engine.find(evidence.id)
        assert image is not None
        new = Side(image=evidence.image, id=config_digest(engine, image), vllm_version=evidence.vllm_version)
        old: Side | None = Side(image=against, id="")
        if against == LATEST and self.repository:
            old = last_release(self.repository, evidence)
        if old is None:
            first = Comparison(old=None, new=new, against=against)
            return earlier.get(first.test, first)
        if old.id == new.id:
            return None
        if reason := self._why_not_run(engine, image):
            return not_compared(old, new, against, reason)

        terms = self.terms(self._settings(engine, image, evidence))
        image = replace(image, reference=evidence.image)
        match = prepare_match(self.workspace, engine, self._old_image(engine, old.image), image, terms)
        known = earlier.get(match.blank().test)
        is_reused = not (isinstance(self.options, BuildOptions) and self.options.no_cache)
        if known and is_reused and not self.accepting(known, evidence).blocking:
            return known.model_copy(update={"against": against})
        return match.run().model_copy(update={"against": against})

    def _why_not_run(self, engine: Engine, image: Image) -> str:
        # Whoever accepts this in advance, as for an urgent fix, does not wait for a comparison.
        if NOT_COMPARED in (name.removeprefix("start/") for name in self.options.accept_change):
            return "The comparison was left out on request."
        if image.platform != engine.platform:
            return f"This engine would have to emulate {image.platform}."
        return ""

    def _old_image(self, engine: Engine, name: str) -> Image:
        """The login of a push is for that registry, and goes to no other."""
        from vllm_kiln.commands.credentials import login_of
        from vllm_kiln.publishing.published import fetch_published
        from vllm_kiln.publishing.registry_tags import image_to_test
        from vllm_kiln.registry.references import parse_image

        if name in self._old_images:
            return self._old_images[name]
        if self.repository and name.startswith((f"{self.repository.name}@", f"{self.repository.name}:")):
            return fetch_published(engine, self.repository, parse_image(name))[1]
        login = None
        if self.repository is None and isinstance(self.options, RegistryOptions):
            login = login_of(self.options)
        return image_to_test(engine, name, login)

    def _settings(self, engine: Engine, image: Image, evidence: Evidence) -> Compare:
        """Today's device file goes before what the image recorded, which has the names of its files only."""
        device = self.workspace.find_device(evidence.device)
        if device or not evidence.built_by_kiln:
            return device.spec.compare if device else Compare()
        recorded = read_manifest(engine, image).spec.compare
        is_model_a_folder = recorded.model and "/" not in recorded.model
        if is_model_a_folder or (recorded.prompts and not self._typed.prompts):
            raise UsageError(
                f"The comparison of {evidence.device} needs files beside its device file, which is not here.",
                "Give the device's folder with --images.",
            )
        return Compare(model=recorded.model)


def is_tested_again_later(evidence: Evidence, options: ReleasingOptions) -> bool:
    """Such an image is compared where that test runs, which is on its accelerator."""
    return not (evidence.reaches(evidence.top_evidence) or options.accept_evidence)


def gate_error(evidence: Evidence) -> KilnError | None:
    """Why the image stays a candidate, if a comparison says that it must."""
    for comparison in evidence.comparisons:
        if error := comparison_error(comparison, is_gate=True):
            error.evidence = evidence
            return error
    return None
