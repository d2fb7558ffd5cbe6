"""Build a plan layer by layer. Each layer is tagged by a hash of its inputs, so unchanged ones build nothing."""

from __future__ import annotations

import json
import re
import shlex
import shutil
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from datetime import datetime, timezone
from functools import cached_property
from pathlib import Path

import docker
from filelock import FileLock

from vllm_kiln import __version__
from vllm_kiln.engine.appending import StepFailedError, append_layer, compares_slowly, packed_changes
from vllm_kiln.engine.build_network import NO_ROUTE, package_manager_settings, proxy_variables
from vllm_kiln.engine.builders import Builder, BuildJob, choose_builder
from vllm_kiln.engine.client import Image, find_image, temporary
from vllm_kiln.engine.os_image import ensure_os_image
from vllm_kiln.engine.vendor_base import ProbedBase
from vllm_kiln.evidence import LayerSize
from vllm_kiln.files import value_sha256, write_atomically
from vllm_kiln.layer_failure import layer_failure
from vllm_kiln.locking.device_locks import local_files
from vllm_kiln.locking.lock_file import Lock, lock_text
from vllm_kiln.paths import INSTALLED, cache_folder
from vllm_kiln.processes import run_captured
from vllm_kiln.progress import Progress, StepLog
from vllm_kiln.rendering.context import Content, changed_meanwhile, identity, write_tar
from vllm_kiln.rendering.dockerfile import dockerfile_string
from vllm_kiln.rendering.download_layout import Download, download_layout
from vllm_kiln.rendering.plan import Layer, Plan
from vllm_kiln.site.settings import Site
from vllm_kiln.sizes import compared_with_last_build

_BENEATH = "the layer beneath"


@dataclass(frozen=True)
class ImageBuild:
    plan: Plan
    lock: Lock
    client: docker.DockerClient
    site: Site
    progress: Progress
    engine: str = "auto"
    no_cache: bool = False
    vendor_base: ProbedBase | None = None

    @cached_property
    def _builder(self) -> Builder:
        return choose_builder(self.client, self.engine)

    def _root(self) -> Image:
        if self.vendor_base:
            return self.vendor_base.image
        os_image = self.plan.device.spec.base.os_image
        return ensure_os_image(self.client, os_image, self.plan.platform, self.site, self.progress)

    def _beneath(self, image: Image, stage: str) -> Beneath:
        """Stand-ins for the stages that a section refers to."""
        if stage:
            return Beneath(image, f"FROM {image.reference} AS {stage}\n")
        if not self.vendor_base:
            return Beneath(image, f"ARG OS_IMAGE={image.reference}\n")
        # Baked in, the scripts' variables also reach `docker exec` and any other entrypoint.
        added = self.vendor_base.environment
        variables = " ".join(f"{name}={dockerfile_string(added[name])}" for name in sorted(added))
        return Beneath(image, f"ARG BASE_IMAGE=probed\nFROM {image.reference} AS probed\nENV {variables}\n")

    def _layers(self) -> tuple[Layer, ...]:
        """The image keeps its lock, for its SBOM and for hotfixes."""
        text = lock_text(self.lock).encode()
        return tuple(
            replace(layer, files={**layer.files, f"{layer.name}/lock.json": text}) if layer.is_last else layer
            for layer in self.plan.layers
        )

    def _downloads_of(self, layer: Layer) -> dict[str, Download]:
        layout, folder = download_layout(self.lock), "vllm" if layer.name == "kernels" else layer.name
        return {name: file for name, file in layout.items() if name.startswith(f"{folder}/")}

    def _may_reuse(self) -> bool:
        return not self.no_cache

    def run(self) -> Built:
        plan = self.plan
        plan.used.lock = self.lock
        root = self._root()
        image, stage, reused, sizes = root, "", [], []
        for layer in self._layers():
            is_last, downloads = layer.is_last, self._downloads_of(layer)
            inputs = layer_inputs(layer, image, downloads)
            if self.vendor_base and not stage:
                inputs["the base's variables"] = value_sha256(self.vendor_base.environment)
            key = value_sha256(inputs)[:12]
            tag = f"vllm-kiln/layer:{layer.name}-{key}"
            if is_last:
                version = re.sub(r"[^\w.]", "-", plan.device.spec.vllm.version)[:100]
                tag = f"{plan.device.repository}:{version}-{key}"
            with FileLock(cache_folder("guards") / key):
                built = find_image(self.client, tag) if self._may_reuse() else None
                changes = self._changes(layer, inputs)
                if built:
                    reused.append(layer.name)
                else:
                    labels = {"io.vllm-kiln.layer": layer.name, **(self._provenance(root) if is_last else {})}
                    built = self._build(layer, tag, self._beneath(image, stage), downloads, labels, changes)
                write_atomically(self._inputs_path(layer), json.dumps(inputs))
            sizes.append(LayerSize(name=layer.name, size=built.size - image.size, changed=changes))
            image, stage = built, layer.name
        if reused:
            self.progress.note(f"Unchanged layers of {plan.device.name}: {', '.join(reused)}")
        return Built(image, compared_with_last_build(plan, sizes))

    def _build(
        self,
        layer: Layer,
        tag: str,
        beneath: Beneath,
        downloads: Mapping[str, Download],
        labels: Mapping[str, str],
        changes: Sequence[str],
    ) -> Image:
        section = layer.text_with_mounts if self._builder.has_mounts else layer.text
        files: dict[str, Content] = dict(layer.files)
        files.update(
            {f"downloads/{name}": content for name, content in self._fetch(layer, downloads).items()}
        )
        secret = package_manager_settings(self.site) if "system/install_system.py" in files else b""
        if secret and not self._builder.has_mounts:
            files["system/site.json"] = secret  # Only a stage that is thrown away sees it.
        network = self.site.build_network if layer.needs_network else "none"
        proxies = proxy_variables() if layer.needs_network else {}
        more = f" and {len(changes) - 4} more" if len(changes) > 4 else ""
        title = f"Build the {layer.name} layer with {self._builder.name}"
        title += f" (changed: {', '.join(changes[:4])}{more})" if changes else ""
        with (
            self.progress.step(title, "build"),
            self._fetching_later_layers(layer),
            self._after_a_shortcut(layer, section, beneath, tag) as (rest, start),
            tempfile.TemporaryFile(dir=cache_folder("scratch")) as context,
        ):
            write_tar({**files, "Dockerfile": _dockerfile(rest, start, bool(downloads))}, context)
            job = BuildJob(
                context, tag, str(self.plan.platform), network, labels, self.no_cache, proxies, secret
            )
            return self._run_job(job, layer, beneath.image)

    @contextmanager
    def _after_a_shortcut(
        self, layer: Layer, section: str, beneath: Beneath, tag: str
    ) -> Iterator[tuple[str, Beneath]]:
        """What is left for the builder, and on what. A small layer may be appended without it."""
        step, interim = layer.python_step, f"vllm-kiln/layer:appending-{tag.rpartition('-')[2]}"
        if not (step and self.engine == "auto" and self._builder.has_mounts and compares_slowly(self.client)):
            yield section, beneath
            return
        log = StepLog(self.plan.device.name, layer.name, self.progress)
        try:
            changes = packed_changes(self.client, beneath.image, step.files, step.command, log)
        except StepFailedError:
            raise layer_failure(layer, beneath.image, log, "none") from None
        made_by = f"RUN {shlex.join(step.command)}"
        with temporary(self.client, "tag", interim):
            if changes and append_layer(self.client, beneath.image, changes, made_by, interim):
                yield step.rest, replace(beneath, head=beneath.head.replace(beneath.image.reference, interim))
            else:
                yield section, beneath

    def _run_job(self, job: BuildJob, layer: Layer, beneath: Image) -> Image:
        log = StepLog(self.plan.device.name, layer.name, self.progress)
        job.context.seek(0)
        if self._builder.build(job, log) and (image := find_image(self.client, job.tag)):
            return image
        if job.network == "default" and NO_ROUTE.search(log.text()):
            self.progress.note(
                f"The {layer.name} layer found no route out of Docker's network, so it now tries the host's. "
                'build_network = "host" in kiln.toml goes there at once.'
            )
            return self._run_job(replace(job, network="host"), layer, beneath)
        raise layer_failure(layer, beneath, log, job.network)

    def _fetch(self, layer: Layer, downloads: Mapping[str, Download]) -> Mapping[str, Content]:
        if not downloads:
            return {}
        from vllm_kiln.downloads.layer_downloads import fetch_downloads
        from vllm_kiln.downloads.package_sources import PackageSources

        with self.progress.step(f"Fetch the {layer.name} layer's packages", "download"):
            self._store_own_wheels(downloads)
            return fetch_downloads(downloads, PackageSources(self.site), self.progress)

    def _store_own_wheels(self, downloads: Mapping[str, Download]) -> None:
        """No index has these, so the cache gets them from the device's folder."""
        from vllm_kiln.downloads import store

        locked = {it.locked.file: it.locked.sha256 for it in downloads.values() if it.locked}
        for path in local_files(self.plan.device):
            sha256 = locked.get(path.name)
            if (
                sha256
                and not store.holds(sha256)
                and not (path.is_file() and store.store_local_file(path) == sha256)
            ):
                raise changed_meanwhile(path)

    def _fetching_later_layers(self, building: Layer) -> AbstractContextManager[None]:
        layers = self._layers()
        later = layers[[layer.name for layer in layers].index(building.name) + 1 :]
        own_wheels = {path.name for path in local_files(self.plan.device)}
        files = {
            it.locked.sha256: it.locked
            for layer in later
            for it in self._downloads_of(layer).values()
            if it.locked and it.locked.file not in own_wheels
        }
        if not files:
            return nullcontext()
        from vllm_kiln.downloads.package_sources import PackageSources

        return PackageSources(self.site).fetching_ahead(list(files.values()))

    def _provenance(self, root: Image) -> dict[str, str]:
        """Labels that describe this build. They are no input of it, or no image would ever be reused."""
        labels = {
            "io.vllm-kiln.lock": self.lock.digest,
            "io.vllm-kiln.version": __version__,
            "org.opencontainers.image.created": datetime.now(timezone.utc).strftime("%Y-%m-%dT%H:%M:%SZ"),
            **self._origin_labels(root),
        }
        if shutil.which("git"):
            describe = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
            exit_code, commit = run_captured(describe, folder=self.plan.device.file.parent)
            if exit_code == 0 and not (self.plan.device.built_in and INSTALLED):
                labels["org.opencontainers.image.revision"] = commit.strip()
        return labels

    def _origin_labels(self, root: Image) -> dict[str, str]:
        digest = root.repo_digests[0].partition("@")[2] if root.repo_digests else root.id
        return {
            "org.opencontainers.image.base.name": self.site.original_reference(root.reference),
            "org.opencontainers.image.base.digest": digest,
        }

    def _inputs_path(self, layer: Layer) -> Path:
        return (
            cache_folder("inputs", self.plan.device.name)
            / f"{self.plan.platform.architecture}-{layer.name}.json"
        )

    def _changes(self, layer: Layer, inputs: Mapping[str, str]) -> list[str]:
        """The inputs that differ from those of this device's last build."""
        earlier = inputs
        with suppress(OSError, ValueError):
            earlier = json.loads(self._inputs_path(layer).read_text())
        return sorted({name.rpartition("/")[2] for name, _ in inputs.items() ^ earlier.items()})


@dataclass(frozen=True)
class Built:
    image: Image
    layers: list[LayerSize]


@dataclass(frozen=True)
class Beneath:
    image: Image
    head: str
    """The Dockerfile lines that put it under the name which the next section uses."""


def layer_inputs(layer: Layer, beneath: Image, downloads: Mapping[str, Download]) -> dict[str, str]:
    """All that the layer's key is made from."""
    return {
        _BENEATH: beneath.id,
        "its Dockerfile section": value_sha256([layer.text, layer.text_with_mounts]),
        **{name: identity(content) for name, content in layer.files.items()},
        **{f"downloads/{name}": value_sha256(download.identity) for name, download in downloads.items()},
    }


def _dockerfile(section: str, beneath: Beneath, has_downloads: bool) -> bytes:
    downloads = "FROM scratch AS downloads\nCOPY downloads /downloads\n" if has_downloads else ""
    return (beneath.head + downloads + section).encode()
