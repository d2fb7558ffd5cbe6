"""The `run.sh` of an exported image. It looks at the customer's host when it runs, never at ours."""

from __future__ import annotations

from vllm_kiln.host.wiring import fixed_flags, sees_all_cards
from vllm_kiln.image_manifest import Manifest
from vllm_kiln.rendering.dockerfile import render_template
from vllm_kiln.vllm_flags import flag_value


def run_script(image: str, manifest: Manifest) -> str:
    hardware, serve = manifest.spec.hardware, manifest.spec.serve
    nodes = [] if hardware.privileged else [*([] if hardware.gpus else hardware.card_nodes), *hardware.nodes]
    paths = [
        {
            "pieces": entry.removeprefix("?").split("{n}"),
            "per_card": "{n}" in entry,
            "optional": entry.startswith("?"),
            "is_mount": is_mount,
        }
        for entries, is_mount in ((nodes, False), (hardware.mounts, True))
        for entry in entries
    ]
    port = flag_value(serve.args, "--port") or ""
    values = {
        "image": image,
        "hardware": hardware,
        "paths": paths,
        "sees_all_cards": sees_all_cards(hardware),
        "fixed_flags": fixed_flags(hardware),
        "models_volume": f"kiln-models-{serve.user.partition(':')[0]}",
        "port": int(port) if port.isdecimal() else 8000,
    }
    return render_template("run.sh.j2", values)
