"""Build a plan. Each layer is tagged by a hash of its inputs, so an unchanged one builds nothing.

A full build, a hotfix and a stand-in differ only in their plans and in the image that they start from.
"""

import json
import math
import re
import shutil
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, cached_property, partial
from pathlib import Path

from filelock import FileLock

from vllm_kiln import __version__
from vllm_kiln._util.cache import Log
from vllm_kiln._util.files import value_sha256, write_atomically
from vllm_kiln._util.paths import INSTALLED
from vllm_kiln._util.remedies import NO_ROUTE, host_remedy
from vllm_kiln.building.downloads import fetch_downloads, laid_out, model_files_of, model_folder_for
from vllm_kiln.building.sealing import CREATED, Sealing, source_date, timestamp
from vllm_kiln.devices.catalog import Device
from vllm_kiln.downloads.packages import Packages
from vllm_kiln.engine.archives import bytes_added, config_digest
from vllm_kiln.engine.assembling import FILE_TIME
from vllm_kiln.engine.builders import Builder, BuildJob, last_step
from vllm_kiln.engine.client import DISK_REMEDY, Engine, Image
from vllm_kiln.errors import BuildError, KilnError, UnavailableError, first_few, last_lines
from vllm_kiln.evidence.records import LayerSize, describe_layers, megabytes
from vllm_kiln.planning.context import Content, under, write_tar
from vllm_kiln.planning.layers import Layer
from vllm_kiln.planning.plan import Plan, layer_inputs, print_layers
from vllm_kiln.site.settings import NO_PROXY_VARIABLES, PROXY_VARIABLES
from vllm_kiln.site.site import Site

MIRRORS_REMEDY = "Check `proxy`, mirrors.system and mirrors.dnf in kiln.toml (docs/site-settings.md)."
_UNITS = {"MB": 10**6, "GB": 10**9}


@dataclass(frozen=True)
class Built:
    image: Image
    layers: list[LayerSize]
    tags: list[str] = field(default_factory=list)
    """The builder's image after each layer."""


@dataclass(frozen=True)
class ImageBuild:
    plan: Plan
    """With its lock."""
    root: Image
    builder: Builder
    no_cache: bool = False
    is_hotfix: bool = False

    @property
    def _engine(self) -> Engine:
        return self.builder.engine

    @property
    def _site(self) -> Site:
        return self._engine.site

    @cached_property
    def _model(self) -> Callable[[], Path]:
        """It is fetched only if one of its layers must be built."""
        return cache(partial(model_folder_for, self.plan, self._site))

    def run(self) -> Built:
        plan, image, reused, sizes = self.plan, self.root, [], []
        runs = [plan.layers] if self.builder.has_own_cache else [(layer,) for layer in plan.layers]
        has_downloads, tags = False, []
        is_image, is_sealed = any(layer.describes_image for layer in plan.layers), self._is_sealed
        for number, layers in enumerate(runs):
            name = layers[0].name if len(layers) == 1 else "whole"
            inputs = {"the layer below": f"{image.id} {image.platform}", **layer_inputs(layers)}
            key = value_sha256(inputs)[:12]
            tag, labels = f"vllm-kiln/layer:{name}-{key}", {"io.vllm-kiln.layer": name}
            is_whole_image = layers is runs[-1] and is_image and not is_sealed
            tags.append(tag := self._image_tag(key) if is_whole_image else tag)
            with FileLock(self._site.cache.folder("guards") / key):
                built = None if self.no_cache or self.builder.exports_cache else self._engine.find(tag)
                changed, earlier_size = self._since_last_build(name, inputs)
                if built:
                    reused.append(name)
                else:
                    if not has_downloads:  # For all the layers that follow, so that a missing file shows now.
                        fetch_downloads(plan, plan.layers[number:], Packages(self._site))
                        has_downloads = True
                    if any(layer.model_files for layer in layers):
                        self._model()  # Steps do not nest.
                    labels |= self._provenance() | {CREATED: timestamp(time.time())} if is_whole_image else {}
                    why = f" (changed: {first_few(changed, 4)})" if changed else ""
                    with self._site.progress.step(
                        f"Build the {name} layer with {self.builder.name}{why}", "build"
                    ):
                        built = self._build(name, layers, image, tag, labels)
                size = built.size - image.size
                write_atomically(self._memo(name), json.dumps({"inputs": inputs, "size": size}))
            growth = None if earlier_size is None else size - earlier_size
            sizes.append(LayerSize(name=name, size=size, growth=growth, changed=changed))
            image = built
        if reused:
            self._site.progress.note(f"Unchanged layers of {plan.device.name}: {', '.join(reused)}")
        self._check_budget(image, sizes)
        return Built(self._sealed(image) if is_image and is_sealed else image, sizes, tags)

    @property
    def _is_sealed(self) -> bool:
        """It copies the whole image, so on a base that is somebody else's, and often large, it must be asked for."""
        asked, is_dated = self.plan.device.spec.reproducible, source_date(self._site.environment) is not None
        return (
            is_dated or not self.plan.base_image if asked is None else asked
        ) and not self.builder.inlines_cache

    def _sealed(self, built: Image) -> Image:
        date = source_date(self._site.environment)
        key = value_sha256([built.id, date])[:12]
        with FileLock(self._site.cache.folder("guards") / key):
            if not self.no_cache and (image := self._engine.find(self._image_tag(key))):
                return image
            date = (self._commit[1] if self._commit else FILE_TIME) if date is None else date
            with self._site.progress.step("Make the image reproducible", "seal"):
                return Sealing(self._engine, built, self.root, date).run(
                    self._provenance(), self._image_tag(key)
                )

    def _image_tag(self, key: str) -> str:
        version = re.sub(r"[^\w.]", "-", self.plan.device.spec.vllm.version)[:100]
        return f"{self.plan.device.repository}:{version}-{key}"

    def _check_budget(self, image: Image, layers: Sequence[LayerSize]) -> None:
        """The budget is for what the build adds, since somebody else's base weighs what it weighs."""
        device, budget = self.plan.device, self.plan.device.spec.size_budget
        most = float(budget[:-2]) * _UNITS[budget[-2:]] if budget and not device.rehearsal else math.inf
        # No store counts less than the files, so the slow and exact count is needed only above the budget.
        if (
            image.size - self.root.size > most
            and (added := bytes_added(self._engine, image, self.root)) > most
        ):
            raise BuildError(
                f"{device.name} adds {megabytes(added)} to its base, and its size_budget is {budget}.",
                f"Layers: {describe_layers(layers)}\nTrim what grew, or raise size_budget in {device.file}.",
            )

    def _build(
        self, name: str, layers: Sequence[Layer], parent: Image, tag: str, labels: Mapping[str, str]
    ) -> Image:
        site, mounts = self._site, self.builder.has_mounts
        secret = _package_manager_settings(site) if any(layer.reads_site for layer in layers) else b""
        dockerfile = print_layers(layers, self.builder.name_of(parent), mounts=mounts)
        files: dict[str, Content] = {"Dockerfile": dockerfile.encode()}
        for layer in layers:
            files |= under(layer.name, layer.files)
            files |= under(f"downloads/{layer.downloads_from}", laid_out(layer.downloads, Packages(site)))
            files |= model_files_of(layer, self._model)
            if layer.reads_site and not mounts:
                files[f"{layer.name}/site.json"] = secret  # Only a stage that is thrown away sees it.
        network, proxies = network_settings(site) if any(it.needs_network for it in layers) else ("none", {})
        with tempfile.TemporaryFile(dir=site.cache.folder("scratch")) as context:
            write_tar(files, context)
            platform = str(self.plan.platform)
            secrets = {"site": secret} if secret else {}
            job = BuildJob(context, parent, tag, platform, network, labels, self.no_cache, proxies, secrets)
            image, log = run_job(self.builder, job, self.plan.device.name, name)
        if image is None:
            raise layer_failure(name, layers, job, log, self._engine.command)
        return image

    def _provenance(self) -> dict[str, str]:
        """Labels that describe this build. They are no input of it, or no image would ever be reused."""
        device, root = self.plan.device, self.root
        labels = {
            "io.vllm-kiln.lock": self.plan.lock.digest if self.plan.lock else "",
            "io.vllm-kiln.version": __version__,
            "io.vllm-kiln.device-files": json.dumps(device.file_hashes),
        }
        if self.is_hotfix:
            labels["io.vllm-kiln.hotfix-of"] = root.id
        else:
            is_ours = root.reference.startswith("vllm-kiln/os:")  # Some stores make a digest up for it.
            digest = root.repo_digests[0].partition("@")[2] if root.repo_digests else root.id
            digest = config_digest(self._engine, root) if is_ours else digest
            labels["org.opencontainers.image.base.name"] = self._site.settings.original_reference(
                root.reference
            )
            labels["org.opencontainers.image.base.digest"] = digest
        return labels | ({"org.opencontainers.image.revision": self._commit[0]} if self._commit else {})

    @cached_property
    def _commit(self) -> tuple[str, int] | None:
        return commit_of(self.plan.device, self._site)

    def _memo(self, name: str) -> Path:
        folder = self._site.cache.folder("layers", self.plan.device.repository)
        return folder / f"{self.plan.platform.architecture}-{name}.json"

    def _since_last_build(self, name: str, inputs: Mapping[str, str]) -> tuple[list[str], int | None]:
        """The inputs that differ from those of this device's last build here, and the size that it had."""
        with suppress(OSError, ValueError):
            earlier = json.loads(self._memo(name).read_text())
            differing = inputs.items() ^ earlier["inputs"].items()
            return sorted({path.rpartition("/")[2] for path, _ in differing}), earlier["size"]
        return [], None


def commit_of(device: Device, site: Site) -> tuple[str, int] | None:
    """The commit of the device file's repository, and its time. It ends in `-dirty` if files have changed since."""
    if site.settings.offline_commit or not shutil.which("git") or (device.built_in and INSTALLED):
        return site.settings.offline_commit
    describe = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    exit_code, commit = site.run(describe, device.file.parent)
    seconds = site.run(["git", "log", "-1", "--no-show-signature", "--format=%ct"], device.file.parent)[1]
    return None if exit_code else (commit.split()[-1], int(seconds.split()[-1]))


def network_settings(site: Site) -> tuple[str, dict[str, str]]:
    """The network, and the proxies. Docker passes those to RUN undeclared, and keeps them out of the image."""
    names = filter(site.environment.get, (*PROXY_VARIABLES, *NO_PROXY_VARIABLES))
    return site.settings.build_network, {name: site.environment[name] for name in names}


def run_job(builder: Builder, job: BuildJob, device: str, layer: str) -> tuple[Image | None, Log]:
    """The image if it was built, and the builder's log."""
    log = builder.engine.site.cache.new_log(device, layer)
    job.context.seek(0)
    image = builder.engine.find(job.tag) if builder.build(job, log) else None
    return image, log


def layer_failure(name: str, layers: Sequence[Layer], job: BuildJob, log: Log, command: str) -> KilnError:
    """Turn a failed build's log into its cause and a remedy."""
    output, subject = log.text(), f"The {name} layer"
    instruction, own_words = last_step(output)
    for block in filter(None, (layer.block for layer in layers)):
        if (line := block.line_of(instruction)) or len(layers) == 1:
            subject = f"{block.file}, line {line or block.line}: the block {block.name}"
    problem, where = f"{subject} failed:\n{last_lines(own_words or output)}", f"Log: {log.path}"
    if remedy := DISK_REMEDY if "no space left" in output.lower() else host_remedy(output):
        return UnavailableError(problem, f"{remedy}\n{where}")
    if job.network != "none" and NO_ROUTE.search(output):
        return UnavailableError(problem, f"{no_route_remedy(job.network)}\n{where}")
    shell = f"{command} run --rm -it --user 0 --entrypoint sh {job.parent and job.parent.reference}"
    return BuildError(problem, f"{where}\nA shell at the last good layer: {shell}")


def no_route_remedy(network: str) -> str:
    if network == "host":
        return f"It ran on the host's network, so build_network cannot help.\n{MIRRORS_REMEDY}"
    return (
        'If containers have no route out on this host, set build_network = "host" in kiln.toml. '
        f"The build can then reach all that this host can, its local services too.\n{MIRRORS_REMEDY}"
    )


def _package_manager_settings(site: Site) -> bytes:
    """For in_image/install_system.py. The addresses may hold passwords."""
    authorities = Path(site.ca_file).read_text(encoding="utf-8") if site.ca_file else ""
    mirrors = {"system": dict(site.settings.system_mirrors), "dnf": site.settings.dnf_mirror}
    return json.dumps({**mirrors, "ca": authorities}).encode()
