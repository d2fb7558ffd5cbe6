"""The audit's check of an image's configuration, which only the engine can see."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from vllm_kiln.evidence import Check, failed, passed

_ENTRYPOINT = ["python", "-m", "vllm_kiln_plugin.entrypoint"]


def check_settings(spec: Mapping[str, Any], config: Mapping[str, Any]) -> Check:
    """Compare the device that an image records with the `Config` of `docker inspect`."""
    serve = spec.get("serve", {})
    portable = {"KILN_PORTABLE": "1"} if serve.get("portable") else {}
    wanted = {"HOME": "/home/kiln", **portable, **spec.get("env", {})}
    found = dict(entry.partition("=")[::2] for entry in config.get("Env") or ())
    # The value that was found is not shown: nothing has checked that it is no secret.
    problems = [
        f"{name} should be {value!r}, but {'has another value' if name in found else 'is not set'}"
        for name, value in wanted.items()
        if found.get(name) != value
    ]
    user = config.get("User") or "root"
    if user != serve.get("user"):
        problems.append(f"the user is {user}, but serve.user is {serve.get('user')}")
    entrypoint = list(config.get("Entrypoint") or ())
    if entrypoint[-len(_ENTRYPOINT) :] != _ENTRYPOINT:  # An init, such as tini, may come first.
        program = entrypoint[0] if entrypoint else "nothing"
        problems.append(f"the entrypoint runs {program}, and does not end in `{' '.join(_ENTRYPOINT)}`")
    if problems:
        return failed("settings", "; ".join(problems))
    return passed("settings", f"the user {user}, the entrypoint and {', '.join(wanted)} are as declared")
