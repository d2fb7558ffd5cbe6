"""One comparison, from two images to its record.

`served.py` has the usual case. `front_ends.py` is for a model that this host cannot serve.
"""

import re
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime, timezone
from typing import Any

from packaging.utils import canonicalize_name

from vllm_kiln._util.cache import Log
from vllm_kiln._util.paths import in_image_script
from vllm_kiln.comparing import names
from vllm_kiln.comparing.contenders import Contender
from vllm_kiln.comparing.front_ends import compare_front_ends
from vllm_kiln.comparing.models import Setups
from vllm_kiln.comparing.prompts import PromptSet
from vllm_kiln.comparing.rounds import Round
from vllm_kiln.comparing.served import ServedComparison
from vllm_kiln.comparing.servers import LostError
from vllm_kiln.engine.client import Engine
from vllm_kiln.engine.containers import run_to_end
from vllm_kiln.engine.launch import Launch
from vllm_kiln.errors import UnavailableError
from vllm_kiln.evidence.comparisons import NOT_COMPARED, Comparison, Finding
from vllm_kiln.host.wiring import lock_cards

_ONLY_THE_FRONT_END = (
    "Answers, metrics, routes, speed and memory were not compared, because nothing was served."
)


@dataclass(frozen=True)
class Match:
    """All that is known before a server starts."""

    engine: Engine
    old: Contender
    new: Contender
    setups: Setups
    prompt_set: PromptSet

    def blank(self) -> Comparison:
        accelerator = self.new.placement.accelerator
        return Comparison(
            old=self.old.side(self.engine, self.setups.old),
            new=self.new.side(self.engine, self.setups.new),
            model=self.setups.new.model.name,
            prompts=self.prompt_set.digest,
            accelerator=accelerator.name if accelerator else "",
            served=not self.setups.why_not_served,
        )

    def run(self) -> Comparison:
        site = self.engine.site
        blank = self.blank()
        log = site.cache.new_log(self.new.manifest.device, "compare")
        started = time.monotonic()
        with site.progress.step(
            f"Compare with {self.old.image.reference}, on {blank.model}", "compare"
        ) as step:
            packages = list(self._package_findings())
            found = self._serve(log)
            found["findings"] = [*self._model_findings(), *found["findings"], *packages]
            seconds = round(time.monotonic() - started, 1)
            comparison = blank.model_copy(
                update={**found, "seconds": seconds, "time": datetime.now(timezone.utc)}
            )
            step.failed = bool(comparison.blocking)
        if any(finding.name in ("server", NOT_COMPARED) for finding in comparison.blocking):
            site.progress.note(f"The servers' output is in {log.path}")
        return Comparison.model_validate(comparison.model_dump())  # This masks the secrets in its texts.

    def _serve(self, log: Log) -> dict[str, Any]:
        if self.setups.why_not_served:
            return self._front_ends(self.setups.why_not_served, log)
        placement = self.new.placement if self.new.placement.wiring.cards else self.old.placement
        round_ = Round(self.engine, self.setups.old, self.setups.new, self.new.machine, log)
        try:
            with lock_cards(placement.hardware, placement.wiring.cards, self.engine.site.progress):
                if limited := round_.in_less_memory():
                    # A long context, or an image that needs far more memory, may not fit in the limit.
                    with suppress(LostError):
                        return ServedComparison(limited, self.prompt_set).run()
                return ServedComparison(round_, self.prompt_set).run()
        except LostError as error:
            # On its accelerator, the old image is known to serve. There, its failure is the machine's.
            if error.role == "old" and error.has_refused_to_start and not placement.wiring.cards:
                return self._front_ends(str(error), log)
            is_new_images_fault = error.role == "new" and not error.is_inconclusive
            name = "server" if is_new_images_fault else NOT_COMPARED
            return {"findings": [Finding(kind="start", name=name, detail=str(error))], "served": False}

    def _front_ends(self, reason: str, log: Log) -> dict[str, Any]:
        findings = compare_front_ends(self.engine, self.setups.old, self.setups.new, self.prompt_set, log)
        return {"findings": findings, "served": False, "skipped": [f"{_ONLY_THE_FRONT_END} {reason}"]}

    def _model_findings(self) -> Iterator[Finding]:
        """Each image may have a model of its own inside."""
        old, new = (
            f"{setup.model.name}@{setup.model.revision}" for setup in (self.setups.old, self.setups.new)
        )
        if old != new:
            yield Finding(
                kind="answers", name="model", old=old, new=new, detail="The image contains another model."
            )

    def _package_findings(self) -> Iterator[Finding]:
        entries = self.old.manifest.spec.python.packages
        asked_for = {canonicalize_name(re.split(r"[^\w.-]", entry)[0]) for entry in entries}
        return names.judge_packages(self._packages(self.old), self._packages(self.new), asked_for)

    def _packages(self, contender: Contender) -> dict[str, Any]:
        arguments = ["-c", in_image_script("list_requirements")]
        injection = contender.injection
        launch = Launch(contender.image.id, "packages", arguments, injection.python, injection.environment)
        output = run_to_end(self.engine, launch, 300)
        packages = output.printed_json()
        if not packages:
            raise UnavailableError(
                f"The packages of {contender.image.reference} cannot be listed: {output.last_words()}",
                "Test that image with `smoke --image` first.",
            )
        return {name: package for name, package in packages.items() if name != "vllm-kiln-plugin"}
