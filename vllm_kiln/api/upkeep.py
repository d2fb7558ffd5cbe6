"""The daily work around builds: init, show, list, diff and clean."""

from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

from vllm_kiln._util import paths
from vllm_kiln._util.platforms import parse_platform
from vllm_kiln._util.user_files import user_path
from vllm_kiln.api.options import DiffOptions, PlanOptions
from vllm_kiln.api.planning import Planning
from vllm_kiln.devices.catalog import IMAGE_NAME, Catalog, Device
from vllm_kiln.devices.explaining import Setting, json_schema, settings_of
from vllm_kiln.engine.connecting import connect
from vllm_kiln.errors import PublishError, UnavailableError, UsageError, one_of, suggestion
from vllm_kiln.proving.history import History
from vllm_kiln.publishing.published import fetch_published, image_for, read_published
from vllm_kiln.registry.references import names_a_registry, parse_image
from vllm_kiln.upkeep import differences
from vllm_kiln.upkeep.cleaning import Cleaning, clean
from vllm_kiln.upkeep.starting import start_device
from vllm_kiln.upkeep.states import State, state_of


class Upkeep(Planning):
    def init(
        self, name: str, *, extends: str = "cpu", ci: Literal["github", "gitlab"] | None = None
    ) -> list[Path]:
        """Write a new device into the last of the `images` folders, and return every file that was written."""
        with self._explaining():
            if not IMAGE_NAME.fullmatch(name) or len(name) > 64 or name == "all":
                problem = f"{name!r} cannot be a device's name."
                raise UsageError(problem, "Use up to 64 small letters and digits, joined by - or _.")
            folder = (self._images or [Path("my-images")])[-1].expanduser()
            if user_path(folder) == paths.BUILT_IN_DEVICES:
                raise UsageError(f"{folder} holds the built-in devices.", "Give --images another folder.")
            catalog = Catalog([it for it in (*self._images, folder) if it.is_dir()])
            for other in (
                it for it in folder.glob("*/device.toml") if catalog.is_same_name(it.parent.name, name)
            ):
                raise UsageError(f"{other} exists, so nothing was written.", "Choose another name.")
            service = ci and one_of(ci, ("github", "gitlab"), "CI service")
            return start_device(name, folder, catalog.one(extends), service, self._site)

    def show(self, device: str) -> list[Setting]:
        """The merged device's values, each with the file that set it."""
        with self._explaining():
            return settings_of(self._catalog.one(device))

    def schema(self) -> dict[str, Any]:
        """The JSON schema of a device file."""
        return json_schema()

    def states(self, *selectors: str) -> list[tuple[Device, State]]:
        """Your own devices first, each with what its last build on this machine has shown."""
        with self._explaining():
            devices, engine = sorted(self.devices(*selectors), key=lambda it: it.built_in), None
            if not History(self._cache).has_builds():
                return [(device, State("not built")) for device in devices]
            with suppress(UnavailableError):
                engine = connect(self._site)
            return [(device, state_of(device, self._site, engine)) for device in devices]

    def diff(self, a: str, b: str, **options: Any) -> differences.Difference:
        """Each side is a device, an image on the engine, or a published image."""
        with self._explaining():
            chosen = DiffOptions.of(options)
            one, other = self._contents(a, chosen), self._contents(b, chosen)
            result = differences.difference((a, b), one, other)
            if (
                one.image
                and other.image
                and one.image.id != other.image.id
                and not (result.base or result.packages)
            ):
                return differences.with_files(result, connect(self._site), one.image, other.image)
            return result

    def clean(self, *, dry_run: bool = False) -> Cleaning:
        """Remove old images and downloads, and keep what the last builds need."""
        with self._explaining_errors(), self._cache.held() if dry_run else self._cache.held_alone():
            return clean(connect(self._site), dry_run=dry_run)

    def _contents(self, name: str, options: DiffOptions) -> differences.Contents:
        site, names = self._site, self._catalog.names()
        if any(Catalog.is_same_name(name, known) for known in names):
            return differences.of_device(self._plan(name, PlanOptions(platform=options.platform)), site)
        if names_a_registry(name):
            with suppress(UnavailableError):
                if image := (engine := connect(site)).find(name):
                    return differences.of_local_image(engine, image)
            reference, platform = parse_image(name), str(parse_platform(options.platform))
            repository = options.repository(reference, site)
            manifest = image_for(repository, reference, platform)
            with suppress(PublishError):  # With nothing attached, only the image itself can tell.
                return differences.of_published_image(read_published(repository, manifest))
            engine = connect(site)
            return differences.of_local_image(
                engine, fetch_published(engine, repository, reference, platform)[1]
            )
        if image := (engine := connect(site)).local(name):
            return differences.of_local_image(engine, image)
        raise UsageError(
            f"{name} is no device, and no image on this engine.{suggestion(name, names)}",
            "Give a device's name, a local image, or a published one as HOST/PATH:TAG.",
        )
