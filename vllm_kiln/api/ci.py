"""What CI must build."""

from typing import Any, Literal

from vllm_kiln.api.options import MatrixOptions
from vllm_kiln.api.planning import Planning
from vllm_kiln.ci.gitlab import child_pipeline
from vllm_kiln.ci.matrix import Entry, hashes_at, is_released, matrix_entry
from vllm_kiln.errors import UsageError, one_of
from vllm_kiln.registry.references import parse_repository


class Ci(Planning):
    def matrix(
        self,
        *selectors: str,
        since: str | None = None,
        format: Literal["github", "gitlab"] = "github",
        **options: Any,
    ) -> list[Entry]:
        """What CI must build, and on which runners: what differs from its last release in `repo`, or from `since`."""
        with self._explaining():
            one_of(format, ("github", "gitlab"), "format")
            chosen = MatrixOptions.of(options)
            if chosen.repo is not None and since:
                raise UsageError("--repo and --since each say what to compare with.", "Drop one.")
            devices = self.devices(*selectors)
            entries = [matrix_entry(device, format, self._site) for device in devices]
            if chosen.repo is None:
                earlier = hashes_at(since or "", self._images, self._site)
                return [
                    entry for entry in entries if any(build.inputs not in earlier for build in entry.builds)
                ]
            repository = chosen.repository(parse_repository(chosen.repo), self._site)
            tags = repository.tags(
                may_be_hidden=True
            )  # Some registries refuse a repository that is still to be made.
            pairs = zip(devices, entries, strict=True)
            return [entry for device, entry in pairs if not is_released(device, entry, repository, tags)]

    def gitlab_pipeline(self, *selectors: str, since: str | None = None, **options: Any) -> str:
        entries = self.matrix(*selectors, since=since, format="gitlab", **options)
        program, _, script = self._site.command.partition(" ")
        command = ["python3", script] if script else [program]
        return child_pipeline(entries, command, [str(folder) for folder in self._images])
