"""What `publish` and `build --push` share."""

from __future__ import annotations

import argparse
from dataclasses import dataclass

import docker

from vllm_kiln.cli import registry_access
from vllm_kiln.cli.outcomes import published_summary
from vllm_kiln.cli.terminal import Terminal
from vllm_kiln.devices.catalog import Device
from vllm_kiln.errors import UsageError
from vllm_kiln.evidence import ImageEvidence
from vllm_kiln.publishing.candidates import publish
from vllm_kiln.publishing.gate import admitted, redistribution_error, rehearsal_error
from vllm_kiln.publishing.releases import ReleaseOptions
from vllm_kiln.publishing.tags import Tags
from vllm_kiln.registry.references import parse_repository
from vllm_kiln.registry.repository import Repository
from vllm_kiln.site.settings import Site


@dataclass(frozen=True)
class Destination:
    repository: Repository
    options: ReleaseOptions
    arguments: argparse.Namespace

    @classmethod
    def of(cls, name: str, arguments: argparse.Namespace, site: Site) -> Destination:
        if arguments.candidate and (arguments.accept_evidence or arguments.revision):
            raise UsageError(
                "--candidate releases nothing, so --accept-evidence and --revision do not apply.",
                "Give those to `promote`.",
            )
        options = ReleaseOptions(
            arguments.accept_evidence,
            arguments.revision,
            registry_access.signer(arguments),
            not arguments.forward_only,
            arguments.waive,
        )
        return cls(
            registry_access.open_repository(parse_repository(name), arguments, site), options, arguments
        )

    def check(self, device: Device) -> None:
        """Refuse now what would be refused after a long build."""
        if device.rehearsal:
            raise rehearsal_error(device.repository)
        Tags(device.name, device.spec.vllm.version)
        if not device.spec.publish.redistributable and not self.arguments.allow_redistribution:
            raise redistribution_error(device.name)

    def push(self, client: docker.DockerClient, claim: ImageEvidence) -> ImageEvidence:
        proved = admitted(
            client, claim, redistributes=self.arguments.allow_redistribution, waiver=self.options.waiver
        )
        self.repository.check_writable()
        outcome = publish(
            client, proved, self.repository, self.options, Terminal(), candidate_only=self.arguments.candidate
        )
        title = "candidate" if outcome.held_back else "released" if outcome.is_new else "already released"
        print(published_summary(title, outcome.evidence, {"Held back": outcome.held_back}), flush=True)
        return outcome.evidence
