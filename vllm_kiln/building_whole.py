"""Build all layers in one run of a buildx builder, whose own cache then decides what is reused."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

from vllm_kiln.building import Beneath, ImageBuild
from vllm_kiln.engine.builders import Builder
from vllm_kiln.engine.buildx import Buildx, as_oci_layout
from vllm_kiln.engine.client import Image
from vllm_kiln.rendering.download_layout import Download, download_layout
from vllm_kiln.rendering.plan import Layer

_SENT_ROOT = "kiln-root"


@dataclass(frozen=True, kw_only=True)
class WholeBuild(ImageBuild):
    buildx: Buildx
    cache_from: tuple[str, ...] = ()
    cache_to: tuple[str, ...] = ()

    def _layers(self) -> tuple[Layer, ...]:
        layers = super()._layers()
        whole = Layer(
            "whole",
            "".join(layer.text for layer in layers),
            "".join(layer.text_with_mounts for layer in layers),
            {name: content for layer in layers for name, content in layer.files.items()},
            needs_network=any(layer.needs_network for layer in layers),
            is_last=True,
        )
        return (whole,)

    def _downloads_of(self, layer: Layer) -> dict[str, Download]:
        return download_layout(self.lock)

    def _may_reuse(self) -> bool:
        return super()._may_reuse() and not self.cache_to

    @cached_property
    def _builder(self) -> Builder:
        options = [f"--cache-from={source}" for source in self.cache_from]
        options += [f"--cache-to={target}" for target in self.cache_to]
        root = self._root()
        if self._name_for_builder(root) == _SENT_ROOT:
            with self.progress.step(f"Prepare {root.reference} for the builder", "base"):
                options.append(f"--build-context={_SENT_ROOT}={as_oci_layout(self.client, root)}")
        return self.buildx.builder(options)

    def _name_for_builder(self, root: Image) -> str:
        if self.buildx.is_engines_own:
            return root.reference
        return root.repo_digests[0] if root.repo_digests and self.site.may_pull else _SENT_ROOT

    def _beneath(self, image: Image, stage: str) -> Beneath:
        named = super()._beneath(replace(image, reference=self._name_for_builder(image)), stage)
        return Beneath(image, named.head)
