"""Move a device to another vLLM: check its patches, lock, build and test, and only then edit its files."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from vllm_kiln._util.masking import redact_arguments
from vllm_kiln.api.building import Building
from vllm_kiln.api.options import BuildOptions, UpgradeOptions
from vllm_kiln.api.patching import chosen_versions
from vllm_kiln.engine.builders import asked_builder
from vllm_kiln.engine.client import Engine
from vllm_kiln.engine.connecting import connect
from vllm_kiln.errors import KilnError
from vllm_kiln.locking.lock_file import lock_text
from vllm_kiln.planning.plan import plan_image
from vllm_kiln.upgrading.editing import check_writable, content_of, with_version, written
from vllm_kiln.upgrading.moving import Move, check_upgradable, followers
from vllm_kiln.upgrading.report import Size, Upgrade, moved_packages


class Upgrading(Building):
    def upgrade(self, device: str, **options: Any) -> Upgrade:
        """Move a device to the release `vllm`. A dry run returns what would fail as `.error`."""
        result = self.try_upgrade(device, **options)
        if result.error and not options.get("dry_run"):
            raise result.error
        return result

    def try_upgrade(self, device: str, **options: Any) -> Upgrade:
        """Like `upgrade`, but a step that fails is returned as `.error`, with all that was found before it."""
        with self._explaining():
            chosen = UpgradeOptions.of(options)
            redact_arguments(list(chosen.vllm_arguments))
            wanted, building = chosen_versions([f"vllm=={chosen.vllm}"])["vllm"], chosen.build_options()
            check_upgradable(self._catalog.one(device), writes=not chosen.dry_run)
            building = self._for_the_engine(building)
            move = Move(self._plan(device, building), wanted, self._site)
        result = Upgrade(device=move.device.name, from_=move.old, to=move.new)
        if not move.is_needed:
            return result.but(status="current")
        try:
            with self._explaining():
                for findings in self._upgrade_steps(move, building, dry_run=chosen.dry_run):
                    result = result.but(**findings)
        except KilnError as error:
            return result.failed(error)
        return result

    def _upgrade_steps(self, move: Move, options: BuildOptions, *, dry_run: bool) -> Iterator[dict[str, Any]]:
        """Yield what each step adds to the report."""
        device, platform, lock_paths = move.device, move.locker.platform, move.lock_paths
        earlier = {path: content_of(path) for path in (*lock_paths.values(), device.file)}
        edited = with_version(earlier[device.file] or b"", move.new, str(device.file))
        for path in () if dry_run else earlier:
            check_writable(path)
        self._progress.timings.clear()
        patches, size = move.patches(), move.size_before()
        yield {
            "patches": patches.patches,
            "removed_flags": move.removed_flags(options.vllm_arguments),
            "size": Size(before=size),
            "files": list(map(str, earlier)),
            "untested_platforms": [str(it) for it in lock_paths if it != platform],
            "followers": followers(device, self._catalog),
        }
        if patches.error and not dry_run:
            raise patches.error

        engine = None if dry_run else connect(self._site)
        builder = asked_builder(engine, options.engine) if engine else None
        locks = {it: move.lock(it) for it in lock_paths}
        patches = move.patches(locks[platform])
        yield {
            "patches": patches.patches,
            "packages": moved_packages(move.locker.state().lock, locks[platform]),
        }
        if patches.error:
            raise patches.error
        if engine is None:
            return

        build, error = self._proved(engine, plan_image(device, platform), builder, options, locks[platform])
        yield {"evidence": build.evidence, "size": Size(before=size, after=build.evidence.size)}
        options.save_report([build.evidence])
        if error and build.evidence.evidence != "none" and not build.evidence.held:
            flag = "--require cpu" if build.evidence.reaches("cpu") else "--no-smoke"
            error.remedy += f"\nTo upgrade on `{build.evidence.evidence}` evidence, give {flag}."
        if error:
            raise error

        files = {path: lock_text(locks[it]).encode() for it, path in lock_paths.items()} | {
            device.file: edited
        }
        with written(files, earlier), _kept_on_failure(engine, f"{device.repository}:latest"):
            self._make_last_build(engine, device, build)
        yield {"status": "upgraded"}


@contextmanager
def _kept_on_failure(engine: Engine, tag: str) -> Iterator[None]:
    earlier = engine.find(tag)
    try:
        yield
    except BaseException:
        if earlier:
            engine.tag(earlier.id, tag)
        elif engine.find(tag):
            engine.untag(tag)
        raise
