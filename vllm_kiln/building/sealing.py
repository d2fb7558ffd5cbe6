"""Give an image the same bytes whenever it is built. Only the newest builders can, so it is done afterwards."""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

from vllm_kiln._util.files import value_sha256, write_atomically
from vllm_kiln.engine.archives import Descriptor, unpack_saved
from vllm_kiln.engine.assembling import FILE_TIME, load_assembled, write_timeless
from vllm_kiln.engine.client import Engine, Image
from vllm_kiln.errors import UsageError

CREATED = "org.opencontainers.image.created"
_LASTING_KEYS = ("architecture", "variant", "os", "config", "rootfs", "history")
# The classic builder notes the container and the image that it used.
_PASSING_SETTINGS = ("Hostname", "Image")
_LAST_SECOND = 253_402_300_799  # Of the year 9999.


def source_date(environment: Mapping[str, str]) -> int | None:
    text = environment.get("SOURCE_DATE_EPOCH", "").strip()
    if text and not (text.isascii() and text.isdecimal() and int(text) <= _LAST_SECOND):
        raise UsageError(
            f"SOURCE_DATE_EPOCH is {text!r}.",
            "Set it to whole seconds since 1970, such as the output of `git log -1 --format=%ct`.",
        )
    return int(text) if text else None


def timestamp(seconds: float) -> str:
    return f"{datetime.fromtimestamp(seconds, timezone.utc):%Y-%m-%dT%H:%M:%SZ}"


def unsealed_tag(image: Image) -> str:
    """It names the builder's own image, whose layers the next build starts from."""
    return f"vllm-kiln/layer:unsealed-{image.id[7:19]}"


@dataclass(frozen=True)
class Sealing:
    engine: Engine
    built: Image
    root: Image
    """Its layers stay as they are."""
    created: int

    def run(self, labels: Mapping[str, str], tag: str) -> Image:
        kept, latest = len(self.root.layers), min(self.created, FILE_TIME)
        known, held = self._on_engine()
        with self.engine.site.cache.scratch() as folder:
            config, saved = unpack_saved(self.engine, self.built, folder)
            digests, files = [*known, *self.built.layers[len(known) :]], list(saved)
            for number in range(max(kept, len(known)), len(saved)):
                files[number] = folder / f"sealed-{number}"
                digests[number] = write_timeless(saved[number], files[number], latest)
                if saved[number] not in files:
                    saved[number].unlink()
            config = self._config(config, digests, labels)
            image, layers = load_assembled(self.engine, config, held, files[len(held) :], tag)
        self.engine.tag(self.built.id, unsealed_tag(image))
        for count in range(kept + 1, len(digests) + 1):
            write_atomically(self._memo(count), json.dumps({"image": image.id, "layers": layers}))
        return image

    def _on_engine(self) -> tuple[tuple[str, ...], list[Descriptor]]:
        """The lowest layers of the result, as far as they need not be sent: their digests, and how they are stored."""
        for count in range(len(self.built.layers), len(self.root.layers), -1):
            with suppress(OSError, ValueError, KeyError):
                memo = json.loads(self._memo(count).read_bytes())
                if earlier := self.engine.find(memo["image"]):
                    return earlier.layers[:count], memo["layers"][:count]
        if self.engine.traits.has_containerd_store:
            return (), []
        return self.root.layers, [{"digest": it} for it in self.root.layers]

    def _memo(self, count: int) -> Path:
        """It names the last image that was sealed from those lowest layers."""
        key = [self.built.layers[:count], len(self.root.layers), min(self.created, FILE_TIME)]
        key.append(self.engine.traits.has_containerd_store)
        return self.engine.site.cache.folder("sealed") / value_sha256(key)

    def _config(
        self, built: Mapping[str, Any], digests: list[str], labels: Mapping[str, str]
    ) -> dict[str, Any]:
        config, created = {key: built[key] for key in _LASTING_KEYS if key in built}, timestamp(self.created)
        settings = {key: it for key, it in config["config"].items() if key not in _PASSING_SETTINGS}
        settings["Labels"] = {**(settings.get("Labels") or {}), **labels, CREATED: created}
        history, layers_below = [], 0
        for entry in config.get("history", ()):
            # Podman's comment names the image below.
            own = {key: it for key, it in entry.items() if key != "comment"} | {"created": created}
            history.append(entry if layers_below < len(self.root.layers) else own)
            layers_below += not entry.get("empty_layer")
        rootfs = {"type": "layers", "diff_ids": digests}
        return config | {"created": created, "config": settings, "history": history, "rootfs": rootfs}
