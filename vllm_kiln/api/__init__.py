"""`Kiln`, the Python interface. Each method checks its keywords, and calls its module in `commands/`.

A method imports that module itself, so that a command loads only the code that it runs.
"""

from __future__ import annotations

import functools
import inspect
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, ParamSpec, TypeVar

from vllm_kiln._util.progress import Event, Progress
from vllm_kiln.commands.workspace import AnyPath, Workspace
from vllm_kiln.errors import KilnError, UsageError, suggestion

if TYPE_CHECKING:
    from vllm_kiln.ci.matrix import Entry
    from vllm_kiln.commands.add_patch import AddedPatch
    from vllm_kiln.commands.clean import Cleaning
    from vllm_kiln.commands.differences import Difference
    from vllm_kiln.commands.states import State
    from vllm_kiln.devices.device import Device
    from vllm_kiln.devices.explaining import Setting
    from vllm_kiln.engine.client import Image
    from vllm_kiln.evidence.comparisons import Comparison
    from vllm_kiln.evidence.records import Evidence, Level
    from vllm_kiln.host.fit import Finding
    from vllm_kiln.locking.device_locks import LockState
    from vllm_kiln.patching.checking import Description, PatchReport
    from vllm_kiln.patching.exporting import Export
    from vllm_kiln.planning.plan import Plan
    from vllm_kiln.publishing.listing import Listed
    from vllm_kiln.publishing.releases import Release
    from vllm_kiln.serving.starting import Running
    from vllm_kiln.upgrading.report import Upgrade

Password = str | Callable[[], str]
Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


def _known_keywords(method: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """An unknown keyword raises `UsageError` with the nearest known one, in place of Python's `TypeError`."""

    @functools.wraps(method)
    def checked(*arguments: Parameters.args, **keywords: Parameters.kwargs) -> Result:
        _, *parameters = inspect.signature(method).parameters.values()
        known = sorted(entry.name for entry in parameters if entry.kind != entry.VAR_POSITIONAL)
        for keyword in keywords:
            if keyword not in known:
                raise UsageError(
                    f"There is no option {keyword!r}.{suggestion(keyword, known)}",
                    f"The options are: {', '.join(known) or 'none'}.",
                )
        return method(*arguments, **keywords)

    return checked


class Kiln:
    """All that the commands do. It prints nothing, returns values, and raises `KilnError`.

    A method's keywords are its command's flags: `--no-smoke` is `no_smoke=True`. `None` means the default.
    See docs/reference/python-api.md.
    """

    def __init__(
        self,
        images: AnyPath | Iterable[AnyPath] = (),
        *,
        progress: Callable[[Event], object] | None = None,
        environment: Mapping[str, str] | None = None,
    ) -> None:
        """`images` replace the folders that kiln.toml names, and `environment` this process's variables."""
        if isinstance(images, str | os.PathLike):
            images = [images]
        if environment is None:
            environment = os.environ
        self._workspace = Workspace([Path(folder) for folder in images], environment, Progress(progress))
        self._workspace.cache.sweep()

    @_known_keywords
    def devices(self, *selectors: str) -> list[Device]:
        """The devices that the names or globs select, or all of them."""
        with self._workspace.command():
            return self._workspace.devices(selectors)

    @_known_keywords
    def states(self, *selectors: str) -> list[tuple[Device, State]]:
        """Your own devices first, each with what its last build on this machine has shown."""
        from vllm_kiln.commands import states

        with self._workspace.command():
            return states.states(self._workspace, selectors)

    @_known_keywords
    def init(
        self, name: str, *, extends: str | None = None, ci: Literal["github", "gitlab"] | None = None
    ) -> list[Path]:
        """Write a new device into the last of the `images` folders, and return every file that was written."""
        from vllm_kiln.commands import init

        with self._workspace.command():
            return init.init(self._workspace, name, extends, ci)

    @_known_keywords
    def show(self, device: str) -> list[Setting]:
        """The merged device's values, each with the file that set it."""
        from vllm_kiln.devices.explaining import settings_of

        with self._workspace.command():
            return settings_of(self._workspace.catalog.one(device))

    @_known_keywords
    def schema(self) -> dict[str, Any]:
        """The JSON schema of a device file."""
        from vllm_kiln.devices.explaining import json_schema

        return json_schema()

    @_known_keywords
    def plan(
        self,
        device: str,
        *,
        platform: str | None = None,
        rehearse: bool = False,
        base_image: AnyPath | None = None,
        vllm_source: AnyPath | None = None,
    ) -> Plan:
        """The steps of a device's image. This needs no engine."""
        from vllm_kiln.commands import options, plan

        with self._workspace.command():
            given = options.PlanOptions.among(locals())
            return plan.plan_one(self._workspace, device, given)

    @_known_keywords
    def plans(
        self,
        *selectors: str,
        platform: str | None = None,
        rehearse: bool = False,
        base_image: AnyPath | None = None,
        vllm_source: AnyPath | None = None,
        check: bool = False,
        upgrade: bool = False,
        upgrade_package: Sequence[str] = (),
    ) -> list[Plan]:
        """The plan of each selected device."""
        from vllm_kiln.commands import options, plan

        with self._workspace.command():
            given = options.LockOptions.among(locals())
            return plan.plan_each(self._workspace, selectors, given)

    @_known_keywords
    def lock(
        self,
        device: str | Plan,
        *,
        platform: str | None = None,
        rehearse: bool = False,
        base_image: AnyPath | None = None,
        vllm_source: AnyPath | None = None,
        check: bool = False,
        upgrade: bool = False,
        upgrade_package: Sequence[str] = (),
    ) -> LockState:
        """Bring the device's lock up to date. With `check`, a stale one is an error."""
        from vllm_kiln.commands import options, plan

        with self._workspace.command():
            given = options.LockOptions.among(locals())
            return plan.lock(self._workspace, device, given)

    @_known_keywords
    def render(
        self,
        device: str | Plan,
        out: AnyPath,
        *,
        engine: Literal["buildkit", "classic"] | None = None,
        platform: str | None = None,
        rehearse: bool = False,
        base_image: AnyPath | None = None,
        vllm_source: AnyPath | None = None,
        locked: bool | None = None,
    ) -> Path:
        """Write `out`/DEVICE, a context for plain `docker build`, and return its Dockerfile."""
        from vllm_kiln.commands import options, plan

        with self._workspace.command():
            given = options.RenderOptions.among(locals())
            return plan.render(self._workspace, device, out, given)

    @_known_keywords
    def build(
        self,
        device: str | Plan | None = None,
        *,
        platform: str | None = None,
        rehearse: bool = False,
        base_image: AnyPath | None = None,
        vllm_source: AnyPath | None = None,
        locked: bool | None = None,
        offline: AnyPath | None = None,
        engine: Literal["auto", "buildkit", "classic"] | None = None,
        no_cache: bool = False,
        no_smoke: bool = False,
        hotfix_of: str | None = None,
        builder: str | None = None,
        cache_from: Sequence[str] = (),
        cache_to: Sequence[str] = (),
        model: AnyPath | None = None,
        checks: AnyPath | None = None,
        run: str | None = None,
        require: Level | None = None,
        timeout: float | None = None,
        cards: Sequence[int] = (),
        keep: bool = False,
        vllm_arguments: Sequence[str] = (),
        waive: str | None = None,
        against: str | None = None,
        prompts: AnyPath | None = None,
        accept_change: Mapping[str, str] | None = None,
        push: str | None = None,
        candidate: bool = False,
        allow_redistribution: bool = False,
        accept_evidence: Literal["static", "cpu"] | None = None,
        revision: int | None = None,
        forward_only: bool = False,
        sarif: AnyPath | None = None,
        sign_key: AnyPath | None = None,
        sign_keyless: bool = False,
        report: AnyPath | None = None,
        html: AnyPath | None = None,
        username: str | None = None,
        password: Password | None = None,
    ) -> Evidence:
        """Lock, build, audit and smoke-test a device; with `push`, publish it too."""
        from vllm_kiln.commands import build, options

        with self._workspace.command():
            given = options.BuildOptions.among(locals())
            return build.build_one(self._workspace, device, given)

    @_known_keywords
    def build_all(
        self,
        *selectors: str,
        platform: str | None = None,
        rehearse: bool = False,
        base_image: AnyPath | None = None,
        vllm_source: AnyPath | None = None,
        locked: bool | None = None,
        offline: AnyPath | None = None,
        engine: Literal["auto", "buildkit", "classic"] | None = None,
        no_cache: bool = False,
        no_smoke: bool = False,
        hotfix_of: str | None = None,
        builder: str | None = None,
        cache_from: Sequence[str] = (),
        cache_to: Sequence[str] = (),
        model: AnyPath | None = None,
        checks: AnyPath | None = None,
        run: str | None = None,
        require: Level | None = None,
        timeout: float | None = None,
        cards: Sequence[int] = (),
        keep: bool = False,
        vllm_arguments: Sequence[str] = (),
        waive: str | None = None,
        against: str | None = None,
        prompts: AnyPath | None = None,
        accept_change: Mapping[str, str] | None = None,
        push: str | None = None,
        candidate: bool = False,
        allow_redistribution: bool = False,
        accept_evidence: Literal["static", "cpu"] | None = None,
        revision: int | None = None,
        forward_only: bool = False,
        sarif: AnyPath | None = None,
        sign_key: AnyPath | None = None,
        sign_keyless: bool = False,
        report: AnyPath | None = None,
        html: AnyPath | None = None,
        username: str | None = None,
        password: Password | None = None,
    ) -> Iterator[Evidence | Release | KilnError]:
        """Yield each device's evidence or error and, with `push`, its release or error. No failure stops the rest."""
        from vllm_kiln.commands import build, options

        with self._workspace.command():
            given = options.BuildOptions.among(locals())
            yield from build.build_each(self._workspace, selectors, given)

    @_known_keywords
    def dry_run(
        self,
        *selectors: str,
        platform: str | None = None,
        rehearse: bool = False,
        base_image: AnyPath | None = None,
        vllm_source: AnyPath | None = None,
        locked: bool | None = None,
        offline: AnyPath | None = None,
        engine: Literal["auto", "buildkit", "classic"] | None = None,
        no_cache: bool = False,
        no_smoke: bool = False,
        hotfix_of: str | None = None,
        builder: str | None = None,
        cache_from: Sequence[str] = (),
        cache_to: Sequence[str] = (),
        model: AnyPath | None = None,
        checks: AnyPath | None = None,
        run: str | None = None,
        require: Level | None = None,
        timeout: float | None = None,
        cards: Sequence[int] = (),
        keep: bool = False,
        vllm_arguments: Sequence[str] = (),
        waive: str | None = None,
        against: str | None = None,
        prompts: AnyPath | None = None,
        accept_change: Mapping[str, str] | None = None,
        push: str | None = None,
        candidate: bool = False,
        allow_redistribution: bool = False,
        accept_evidence: Literal["static", "cpu"] | None = None,
        revision: int | None = None,
        forward_only: bool = False,
        sarif: AnyPath | None = None,
        sign_key: AnyPath | None = None,
        sign_keyless: bool = False,
        report: AnyPath | None = None,
        html: AnyPath | None = None,
        username: str | None = None,
        password: Password | None = None,
    ) -> list[tuple[Plan, LockState]]:
        """Check all that `build` can know with no engine, and change nothing."""
        from vllm_kiln.commands import build, options

        with self._workspace.command():
            given = options.BuildOptions.among(locals())
            return build.dry_run(self._workspace, selectors, given)

    @_known_keywords
    def smoke(
        self,
        image: str,
        *,
        device: str | None = None,
        model: AnyPath | None = None,
        no_weights: bool = False,
        checks: AnyPath | None = None,
        run: str | None = None,
        require: Level | None = None,
        timeout: float | None = None,
        cards: Sequence[int] = (),
        keep: bool = False,
        vllm_arguments: Sequence[str] = (),
        waive: str | None = None,
        against: str | None = None,
        prompts: AnyPath | None = None,
        accept_change: Mapping[str, str] | None = None,
        attach: bool = False,
        sign_key: AnyPath | None = None,
        sign_keyless: bool = False,
        report: AnyPath | None = None,
        html: AnyPath | None = None,
        username: str | None = None,
        password: Password | None = None,
    ) -> Evidence:
        """Audit and smoke-test an image. With `attach`, add the evidence to it in its registry."""
        from vllm_kiln.commands import options, smoke

        with self._workspace.command():
            given = options.SmokeTestOptions.among(locals())
            return smoke.smoke(self._workspace, image, given)

    @_known_keywords
    def compare(
        self,
        old: str,
        new: str,
        *,
        model: AnyPath | None = None,
        prompts: AnyPath | None = None,
        no_weights: bool = False,
        accept_change: Mapping[str, str] | None = None,
        device: str | None = None,
        cards: Sequence[int] = (),
        timeout: float | None = None,
        vllm_arguments: Sequence[str] = (),
        html: AnyPath | None = None,
        username: str | None = None,
        password: Password | None = None,
    ) -> Comparison:
        """Serve both images here. A worse image is no error: the result's `blocking` then lists why."""
        from vllm_kiln.commands import compare, options

        with self._workspace.command():
            given = options.CompareOptions.among(locals())
            return compare.compare(self._workspace, old, new, given)

    @_known_keywords
    def image(self, reference: str) -> Image | None:
        """That image, if the engine has it."""
        from vllm_kiln.engine.connecting import connect

        with self._workspace.command():
            return connect(self._workspace.site).local(reference)

    @_known_keywords
    def publish(
        self,
        build: str | Evidence,
        repo: str,
        *,
        platform: str | None = None,
        candidate: bool = False,
        allow_redistribution: bool = False,
        waive: str | None = None,
        accept_change: Mapping[str, str] | None = None,
        accept_evidence: Literal["static", "cpu"] | None = None,
        revision: int | None = None,
        forward_only: bool = False,
        sarif: AnyPath | None = None,
        sign_key: AnyPath | None = None,
        sign_keyless: bool = False,
        report: AnyPath | None = None,
        username: str | None = None,
        password: Password | None = None,
    ) -> Release:
        """Push what `build` returned, or a device's last build, with its evidence."""
        from vllm_kiln.commands import options, publish

        with self._workspace.command():
            given = options.PublishOptions.among(locals())
            return publish.publish(self._workspace, build, repo, given)

    @_known_keywords
    def promote(
        self,
        *candidates: str,
        waive: str | None = None,
        accept_change: Mapping[str, str] | None = None,
        accept_evidence: Literal["static", "cpu"] | None = None,
        revision: int | None = None,
        forward_only: bool = False,
        sarif: AnyPath | None = None,
        sign_key: AnyPath | None = None,
        sign_keyless: bool = False,
        key: AnyPath | None = None,
        identity: str | None = None,
        issuer: str | None = None,
        report: AnyPath | None = None,
        username: str | None = None,
        password: Password | None = None,
    ) -> Release:
        """Release candidates, one for each platform, by their attached evidence. Or go back to an earlier release."""
        from vllm_kiln.commands import options, promote

        with self._workspace.command():
            given = options.PromoteOptions.among(locals())
            return promote.promote(self._workspace, candidates, given)

    @_known_keywords
    def verify(
        self,
        subject: AnyPath,
        *,
        require: Level | None = None,
        key: AnyPath | None = None,
        identity: str | None = None,
        issuer: str | None = None,
        report: AnyPath | None = None,
        html: AnyPath | None = None,
        username: str | None = None,
        password: Password | None = None,
    ) -> Release:
        """Read back the evidence of a published image or an exported archive, and check it."""
        from vllm_kiln.commands import options, verify

        with self._workspace.command():
            given = options.VerifyOptions.among(locals())
            return verify.verify(self._workspace, subject, given)

    @_known_keywords
    def releases(
        self,
        repo: str,
        *,
        device: str | None = None,
        username: str | None = None,
        password: Password | None = None,
    ) -> list[Listed]:
        """The releases and candidates in a repository. Nothing is pulled, and no signature is checked."""
        from vllm_kiln.commands import options, repositories

        with self._workspace.command():
            given = options.ReleasesOptions.among(locals())
            return repositories.releases(self._workspace, repo, given)

    @_known_keywords
    def scan(
        self,
        device: str | None = None,
        *,
        image: str | None = None,
        sarif: AnyPath | None = None,
        key: AnyPath | None = None,
        identity: str | None = None,
        issuer: str | None = None,
        report: AnyPath | None = None,
        username: str | None = None,
        password: Password | None = None,
    ) -> list[Evidence]:
        """Scan a device's last build or an `image`, with one entry for each platform. A published one is not pulled."""
        from vllm_kiln.commands import options, scan

        with self._workspace.command():
            given = options.ScanOptions.among(locals())
            return scan.scan(self._workspace, device, image, given)

    @_known_keywords
    def export(
        self,
        device: str | Evidence | None = None,
        *,
        out: AnyPath,
        image: str | None = None,
        platform: str | None = None,
        accept_evidence: Literal["static", "cpu"] | None = None,
        allow_redistribution: bool = False,
        waive: str | None = None,
        sarif: AnyPath | None = None,
        report: AnyPath | None = None,
        username: str | None = None,
        password: Password | None = None,
    ) -> Release:
        """Write one archive for a site with no network: of a build, or of a published `image`."""
        from vllm_kiln.commands import export, options

        with self._workspace.command():
            given = options.ExportOptions.among(locals())
            return export.export(self._workspace, device, image, out, given)

    @_known_keywords
    def export_inputs(
        self,
        device: str,
        *,
        out: AnyPath,
        platform: str | None = None,
        rehearse: bool = False,
        base_image: AnyPath | None = None,
        vllm_source: AnyPath | None = None,
        locked: bool | None = None,
        model: AnyPath | None = None,
        allow_redistribution: bool = False,
    ) -> Path:
        """Write all that `build(offline=...)` needs to build and test that device, this tool included."""
        from vllm_kiln.commands import export_inputs, options

        with self._workspace.command():
            given = options.InputsOptions.among(locals())
            return export_inputs.export_inputs(self._workspace, device, out, given)

    @_known_keywords
    def serve(
        self,
        device: str,
        model: AnyPath = "",
        *,
        image: str | None = None,
        rehearse: bool = False,
        cards: Sequence[int] = (),
        host: str | None = None,
        port: int | None = None,
        allow_no_key: bool = False,
        timeout: float | None = None,
        memory: str | None = None,
        cpus: float | None = None,
        cache_size: str | None = None,
        vllm_arguments: Sequence[str] = (),
        build: bool = False,
        base_image: AnyPath | None = None,
        vllm_source: AnyPath | None = None,
        name: str | None = None,
        namespace: str | None = None,
        replicas: int | None = None,
        group: Sequence[int] = (),
        username: str | None = None,
        password: Password | None = None,
    ) -> Running:
        """Start a serving container, and leave it running once it is ready."""
        from vllm_kiln.commands import options, serve

        with self._workspace.command():
            given = options.ServeOptions.among(locals())
            return serve.serve(self._workspace, device, str(model), given)

    @_known_keywords
    def serve_config(
        self,
        device: str,
        model: AnyPath,
        form: Literal["docker", "podman", "compose", "k8s"],
        *,
        image: str | None = None,
        rehearse: bool = False,
        cards: Sequence[int] = (),
        host: str | None = None,
        port: int | None = None,
        allow_no_key: bool = False,
        timeout: float | None = None,
        memory: str | None = None,
        cpus: float | None = None,
        cache_size: str | None = None,
        vllm_arguments: Sequence[str] = (),
        build: bool = False,
        base_image: AnyPath | None = None,
        vllm_source: AnyPath | None = None,
        name: str | None = None,
        namespace: str | None = None,
        replicas: int | None = None,
        group: Sequence[int] = (),
        username: str | None = None,
        password: Password | None = None,
    ) -> str:
        """What `serve` would start, as a `docker run` or `podman run` line, a Compose file or Kubernetes manifests."""
        from vllm_kiln.commands import options, serve

        with self._workspace.command():
            given = options.ServeOptions.among(locals())
            return serve.serve_config(self._workspace, device, str(model), form, given)

    @_known_keywords
    def shell(
        self,
        device: str,
        command: Sequence[str] = (),
        *,
        image: str | None = None,
        rehearse: bool = False,
        cards: Sequence[int] = (),
        build: bool = False,
        base_image: AnyPath | None = None,
        vllm_source: AnyPath | None = None,
        user: str | None = None,
    ) -> int:
        """Run a command, or else bash, in the image with this process's input and output. Return its exit code."""
        from vllm_kiln.commands import options, shell

        given = options.ShellOptions.among(locals())
        return shell.shell(self._workspace, device, command, given)

    @_known_keywords
    def doctor(self, device: str | None = None) -> Iterator[Finding]:
        """Check the engine, disk, mirrors, cards and driver."""
        from vllm_kiln.serving.doctor import diagnose

        with self._workspace.command():
            site = self._workspace.site
            catalog = self._workspace.catalog
            yield from diagnose(None if device is None else catalog.one(device), catalog, site)

    @_known_keywords
    def patches(self, *selectors: str) -> list[Description]:
        """The patches of those devices, or every one."""
        from vllm_kiln.commands import patches

        with self._workspace.command():
            return patches.list_patches(self._workspace, selectors)

    @_known_keywords
    def add_patch(
        self,
        device: str,
        address: str,
        *,
        reverse: bool = False,
        update: bool = False,
        drop: Sequence[str] = (),
        target: str | None = None,
        base_image: str | None = None,
        platform: str | None = None,
    ) -> AddedPatch:
        """Save the diff of a pull request, a commit or any URL beside the device file, and list it there."""
        from vllm_kiln.commands import add_patch, options

        with self._workspace.command():
            given = options.AddPatchOptions.among(locals())
            return add_patch.add_patch(self._workspace, device, address, given)

    @_known_keywords
    def check_patches(
        self,
        device: str,
        *,
        vllm: str | None = None,
        package: Sequence[str] = (),
        base_image: str | None = None,
        patch: Sequence[str] = (),
        platform: str | None = None,
    ) -> PatchReport:
        """How a device's patches fare on a release or an image, which is only read."""
        from vllm_kiln.commands import patches

        with self._workspace.command():
            return patches.check_patches(
                self._workspace,
                device,
                vllm=vllm,
                packages=package or (),
                base_image=base_image,
                only=patch or (),
                platform=platform,
            )

    @_known_keywords
    def export_patches(
        self,
        device: str,
        *,
        out: AnyPath | None = None,
        vllm_source: AnyPath | None = None,
        check: bool = False,
    ) -> Export:
        """Write the diff between a tracked vLLM tree and its release. With `check`, a stale one is an error."""
        from vllm_kiln.commands import patches

        with self._workspace.command():
            return patches.export_patches(
                self._workspace, device, vllm_source=vllm_source, out=out, check=check
            )

    @_known_keywords
    def upgrade(
        self,
        device: str,
        *,
        vllm: str | None = None,
        dry_run: bool = False,
        drop_upstream_patches: bool = False,
        platform: str | None = None,
        engine: Literal["auto", "buildkit", "classic"] | None = None,
        no_smoke: bool = False,
        model: AnyPath | None = None,
        checks: AnyPath | None = None,
        run: str | None = None,
        require: Level | None = None,
        timeout: float | None = None,
        cards: Sequence[int] = (),
        keep: bool = False,
        vllm_arguments: Sequence[str] = (),
        waive: str | None = None,
        against: str | None = None,
        prompts: AnyPath | None = None,
        accept_change: Mapping[str, str] | None = None,
        report: AnyPath | None = None,
    ) -> Upgrade:
        """Move a device to the release `vllm`. A dry run returns what would fail as `.error`."""
        from vllm_kiln.commands import options, upgrade

        with self._workspace.command():
            given = options.UpgradeOptions.among(locals())
            return upgrade.upgrade(self._workspace, device, given)

    @_known_keywords
    def try_upgrade(
        self,
        device: str,
        *,
        vllm: str | None = None,
        dry_run: bool = False,
        drop_upstream_patches: bool = False,
        platform: str | None = None,
        engine: Literal["auto", "buildkit", "classic"] | None = None,
        no_smoke: bool = False,
        model: AnyPath | None = None,
        checks: AnyPath | None = None,
        run: str | None = None,
        require: Level | None = None,
        timeout: float | None = None,
        cards: Sequence[int] = (),
        keep: bool = False,
        vllm_arguments: Sequence[str] = (),
        waive: str | None = None,
        against: str | None = None,
        prompts: AnyPath | None = None,
        accept_change: Mapping[str, str] | None = None,
        report: AnyPath | None = None,
    ) -> Upgrade:
        """Like `upgrade`, but a step that fails is returned as `.error`, with all that was found before it."""
        from vllm_kiln.commands import options, upgrade

        with self._workspace.command():
            given = options.UpgradeOptions.among(locals())
            return upgrade.try_upgrade(self._workspace, device, given)

    @_known_keywords
    def matrix(
        self,
        *selectors: str,
        format: Literal["github", "gitlab"] | None = None,
        since: str | None = None,
        repo: str | None = None,
        report: AnyPath | None = None,
        username: str | None = None,
        password: Password | None = None,
    ) -> list[Entry]:
        """What CI must build, and on which runners: what differs from its last release in `repo`, or from `since`."""
        from vllm_kiln.commands import matrix, options

        with self._workspace.command():
            given = options.MatrixOptions.among(locals())
            return matrix.matrix(self._workspace, selectors, since, format or "github", given)

    @_known_keywords
    def gitlab_pipeline(
        self,
        *selectors: str,
        since: str | None = None,
        repo: str | None = None,
        report: AnyPath | None = None,
        username: str | None = None,
        password: Password | None = None,
    ) -> str:
        """The same as `matrix`, as a child pipeline for GitLab."""
        from vllm_kiln.commands import matrix, options

        with self._workspace.command():
            given = options.MatrixOptions.among(locals())
            return matrix.gitlab_pipeline(self._workspace, selectors, since, given)

    @_known_keywords
    def diff(
        self,
        a: str,
        b: str,
        *,
        platform: str | None = None,
        report: AnyPath | None = None,
        username: str | None = None,
        password: Password | None = None,
    ) -> Difference:
        """Each side is a device, an image on the engine, or a published image."""
        from vllm_kiln.commands import diff, options

        with self._workspace.command():
            given = options.DiffOptions.among(locals())
            return diff.diff(self._workspace, a, b, given)

    @_known_keywords
    def clean(
        self,
        *,
        dry_run: bool = False,
        repo: str | None = None,
        older_than: str | None = None,
        username: str | None = None,
        password: Password | None = None,
    ) -> Cleaning:
        """Remove the old images and downloads on this machine or, with `repo`, the old candidates there."""
        from vllm_kiln.commands import clean, options

        with self._workspace.explaining_errors():
            given = options.CleanOptions.among(locals())
            return clean.clean(self._workspace, given)
