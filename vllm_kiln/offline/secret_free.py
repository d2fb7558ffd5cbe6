"""Keep secrets out of an archive of inputs, which is made to be handed to another site."""

import re
from collections.abc import Iterable
from pathlib import Path

from vllm_kiln._util.plugin import secret_finding
from vllm_kiln.devices.device import Device
from vllm_kiln.devices.secrets import how_to_allow, names_of, secrets_in_config, secrets_in_script
from vllm_kiln.errors import UsageError

_LOGIN = re.compile(r"""(?<![\w+])(?P<scheme>[\w+]+://)(?P<login>[^/\s"']+)@""")
_COMMENT = re.compile(r"(?:^|(?<=\s))#.*", re.MULTILINE)
_QUERY = re.compile(r"""://[^\s"'?]*(\?[^\s"']*)""")


def without_secrets(text: str, file: Path, device: Device) -> str:
    """The text of a file of settings. The other site downloads nothing, so it needs no login."""
    text = _LOGIN.sub(_without_login, text)
    text = _COMMENT.sub(lambda comment: secret_finding.mask_text(comment[0]), text)
    # A lock knows an address by its hash, which covers the query. A Dockerfile's other lines could be anything.
    is_dockerfile = str(file) == device.spec.base.dockerfile
    parts = [text] if is_dockerfile else _QUERY.findall(text)
    for part in parts:
        names = names_of(secret_finding.secrets_in_text(part), device.spec.not_secret)
        if not names:
            continue
        if is_dockerfile:
            raise _refusal(file, names[0], "Use base.secrets.")
        raise _refusal(file, names[0], f"Take it from a variable: {names[0]}=${{VARIABLE}}.")
    return text


def _without_login(url: re.Match[str]) -> str:
    is_account = url["scheme"].endswith("ssh://") and ":" not in url["login"]
    return url[0] if is_account else url["scheme"]


def refuse_secrets(device: Device, files: Iterable[Path]) -> None:
    spec = device.spec
    build_secrets = {entry.partition(",src=")[2] for entry in spec.base.secrets}
    scripts = {*spec.python.setup_scripts, *(step.script for step in spec.steps)}
    for file in sorted(files):
        if str(file) in build_secrets:
            raise _refusal(file, "a secret of base.secrets", "Move it out of that folder.", may_allow=False)
        if str(file) in scripts:
            names = names_of(secrets_in_script(file), spec.not_secret)
            if names:
                raise _refusal(file, names[0], "Take it out of the script.")
        elif file.name.startswith(".") or not _is_in_vllm_tree(file, device):
            names = names_of(secrets_in_config(file), spec.not_secret)
            if names:
                raise _refusal(
                    file, names[0], "Move it out of the folder that is built, or have git ignore it."
                )


def _is_in_vllm_tree(file: Path, device: Device) -> bool:
    """vLLM's own examples and tests have made-up keys. Only hidden files, such as .env, are read there."""
    tree = device.spec.vllm.tree
    return tree is not None and bool(tree.path) and file.is_relative_to(tree.path)


def _refusal(file: Path, name: str, remedy: str, *, may_allow: bool = True) -> UsageError:
    if may_allow:
        remedy += how_to_allow(name)
    return UsageError(f"{file} contains {name}, which would be stored in the archive.", remedy)
