"""The matrix as a GitLab child pipeline."""

import shlex
from collections.abc import Sequence
from typing import Any

from vllm_kiln._util.yaml_text import dump, present
from vllm_kiln.ci.matrix import Entry

_REPO = '"$KILN_REPO"'
_SARIF = "findings.sarif"
# Each job's words are in "$@". These lines add what the pipeline's variables ask for, as .ci/kiln does.
_OPTIONS = [
    'case "$KILN_SIGN" in key) set -- "$@" --sign-key env://COSIGN_PRIVATE_KEY ;; '
    'keyless) set -- "$@" --sign-keyless ;; ?*) echo "KILN_SIGN must be key, keyless or empty."; exit 2 ;; esac',
    '[ -z "$KILN_USERNAME" ] || set -- "$@" --username "$KILN_USERNAME" --password-stdin',
]
_REDISTRIBUTE = '$([ "$KILN_ALLOW_REDISTRIBUTION" != true ] || echo --allow-redistribution)'
# Promotion relies only on what this pipeline's other jobs signed. A key can check its own signatures.
_OWN_IDENTITY = (
    '$([ "$KILN_SIGN" != keyless ] || echo --issuer "$CI_SERVER_URL" '
    '--identity "$CI_PROJECT_URL//$CI_CONFIG_PATH@refs/heads/$CI_COMMIT_BRANCH")'
)
# cosign reads the token from this variable. It is valid until the job's timeout, or for 5 minutes without one.
_EVERY_JOB = {
    "interruptible": False,
    "timeout": "3h",
    "id_tokens": {"SIGSTORE_ID_TOKEN": {"aud": "sigstore"}},
}


def child_pipeline(entries: Sequence[Entry], command: Sequence[str], images: Sequence[str]) -> str:
    """Jobs extend `.kiln`, which the parent pipeline fills with the team's image, services and set-up."""
    tool = shlex.join(command)
    folders = "".join(f" --images {shlex.quote(folder)}" for folder in images)
    jobs: dict[str, Any] = {}

    def add(name: str, stage: str, tags: list[str], needs: list[str], words: str, *, scans: bool) -> str:
        if scans:
            words += f" --sarif {_SARIF}"
        script = [f"set -- {words}", *_OPTIONS, f'printf %s "$KILN_PASSWORD" | {tool} "$@"']
        job = {"stage": stage, "tags": tags, "script": script}
        jobs[name] = {"extends": ".kiln", **present(job), "needs": needs}
        if scans:  # `.kiln` installs the scanners when it sees this variable.
            jobs[name]["variables"] = {"KILN_SCAN": "true"}
            jobs[name]["artifacts"] = {"when": "always", "paths": [_SARIF]}
        return name

    for entry in entries:
        ends = []
        for build in entry.builds:
            name = f"{entry.device} {build.platform}"
            words = f"build{folders} --device {entry.device} --platform {build.platform} --push {_REPO} --candidate"
            end = add(
                f"build {name}", "build", build.runner, [], f"{words} {_REDISTRIBUTE}", scans=entry.scan
            )
            if entry.level == "device":
                words = f"smoke{folders} --image {_REPO}:{build.candidate} --require device --attach"
                end = add(f"card {name}", "card", build.card_runner, [end], words, scans=False)
            ends.append(end)
        candidates = " ".join(f"{_REPO}:{build.candidate}" for build in entry.builds)
        words = f"promote{folders} {candidates} {_OWN_IDENTITY}"
        name = add(f"promote {entry.device}", "promote", entry.runner, ends, words, scans=entry.scan)
        jobs[name]["resource_group"] = f"kiln-{entry.device}"
    # GitLab refuses a pipeline with no job.
    jobs = jobs or {"nothing to build": {"stage": "build", "script": ["echo No device has changed."]}}
    return dump({"stages": ["build", "card", "promote"], ".kiln": _EVERY_JOB, **jobs})
