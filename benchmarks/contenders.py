"""The two ways to the same image, each in a folder of its own that the measurements may edit."""

from __future__ import annotations

import json
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vllm_kiln._util import paths
from vllm_kiln._util.platforms import parse_platform
from vllm_kiln.building.downloads import write_downloads
from vllm_kiln.devices.catalog import Catalog
from vllm_kiln.downloads.packages import Packages
from vllm_kiln.engine.builders import BuildKit, choose_builder
from vllm_kiln.engine.connecting import connect
from vllm_kiln.engine.os_image import ensure_os_image
from vllm_kiln.locking.device_locks import Locker
from vllm_kiln.patching.checking import describe
from vllm_kiln.planning.context import write_folder
from vllm_kiln.planning.download_layout import Download
from vllm_kiln.site.site import Site

Figures = dict[str, Any]
OURS = "vllm-kiln/bench:latest"
BASELINE = "vllm-kiln/bench-baseline:latest"
OS_IMAGE = "vllm-kiln/bench-os:latest"
LABEL = "io.vllm-kiln.benchmark"
_SMALL_PACKAGES = ["humanize", "inflection", "shortuuid"]
_PATCH = "--- /dev/null\n+++ b/vllm/benchmark_edit.py\n@@ -0,0 +1 @@\n+EDIT = {!r}\n"


def run(*words: object, variables: Mapping[str, str] | None = None, folder: Path | None = None) -> str:
    environment = {**os.environ, **(variables or {})}
    result = subprocess.run(
        list(map(str, words)), capture_output=True, text=True, env=environment, cwd=folder
    )
    if result.returncode:
        sys.exit(f"{shlex.join(map(str, words))} failed:\n{result.stdout[-3000:]}{result.stderr[-3000:]}")
    return result.stdout.strip()


@contextmanager
def timed(figures: Figures, name: str) -> Iterator[None]:
    started = time.monotonic()
    yield
    figures[name] = round(time.monotonic() - started, 2)


@dataclass(frozen=True)
class Pair:
    folder: Path
    site: Site
    cache: Path | None = None
    rounds: int = 3

    @property
    def tool(self) -> Path:
        return self.folder / "tool"

    @property
    def context(self) -> Path:
        return self.folder / "baseline"

    def kiln(self, *words: object) -> str:
        variables = {**self.site.environment, "PYTHONPATH": str(self.tool)}
        variables["KILN_CACHE_DIR"] = str(self.cache or self.folder / "cache")
        variables["KILN_STATE_HOME"] = variables["KILN_CACHE_DIR"]  # A fresh runner has neither.
        return run(sys.executable, "-m", "vllm_kiln", *words, variables=variables, folder=self.tool)

    def build_ours(self, *options: object) -> None:
        self.kiln("--images", self.folder / "images", "--device=bench", "--no-smoke", *options)

    def docker(self, *words: object) -> str:
        return run("docker", *words, variables=self.site.environment)

    def docker_build(self, *words: object) -> None:
        builder = choose_builder(connect(self.site), "buildkit")
        assert isinstance(builder, BuildKit)
        run(*builder.command, *words, variables={**self.site.environment, "DOCKER_BUILDKIT": "1"})

    def build_baseline(self, *options: str) -> None:
        secrets = [f"--secret=id={name},src={self.folder / name}" for name in ("site", "ca")]
        version = Catalog().load("cpu").spec.vllm.version
        values = [f"--build-arg=OS_IMAGE={OS_IMAGE}", f"--build-arg=VLLM={version}"]
        values.append("--build-arg=BUILDKIT_INLINE_CACHE=1")
        self.docker_build("--network=host", f"--tag={BASELINE}", *values, *secrets, *options, self.context)

    def add_package(self) -> None:
        """Another small one at each call."""
        device = self.folder / "images/bench/device.toml"
        dockerfile = self.context / "Dockerfile"
        count = sum(name in device.read_text() for name in _SMALL_PACKAGES)
        added = _SMALL_PACKAGES[: count + 1]
        device.write_text(
            f"{device.read_text().partition('python.packages')[0]}python.packages = {json.dumps(added)}\n"
        )
        mounts = "--mount=type=secret,id=site --mount=type=secret,id=ca"
        step = f"RUN {mounts} . /run/secrets/site && pip install --quiet {added[-1]}"
        dockerfile.write_text(
            dockerfile.read_text().replace("ENV KILN_PORTABLE", f"{step}\nENV KILN_PORTABLE")
        )

    def edit_patch(self) -> None:
        for folder in (self.folder / "images/bench", self.context / "patches"):
            (folder / "edit.patch").write_text(_PATCH.format(uuid.uuid4().hex))

    def edit_plugin(self) -> None:
        for folder in (self.tool, self.context):
            with (folder / "plugin/vllm_kiln_plugin/healthcheck.py").open("a") as source:
                source.write(f"# {uuid.uuid4().hex}\n")


@contextmanager
def made_pair(site: Site, kept: Path | None) -> Iterator[Pair]:
    with tempfile.TemporaryDirectory() as scratch:
        pair = Pair(kept.absolute() if kept else Path(scratch), site)
        try:
            if not pair.tool.exists():
                _prepare(pair, site)
            _write_site_secrets(pair, site)
            yield pair
        finally:
            for name in ("site", "ca"):
                (pair.folder / name).unlink(missing_ok=True)
            if not kept:
                run("docker", "image", "prune", "--all", "--force", f"--filter=label={LABEL}")


def _prepare(pair: Pair, site: Site) -> None:
    spec = Catalog().load("cpu").spec
    platform = parse_platform(None)
    lock = Locker(Catalog().load("cpu"), platform, site).current(locked=True)
    for name in ("vllm_kiln", "images", "plugin", "templates"):
        shutil.copytree(paths.DATA / name, pair.tool / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("Dockerfile.base", "requirements.txt"):
        shutil.copy(paths.DATA / name, pair.tool)
    device = f'extends = "cpu"\nbase.os_image = "{OS_IMAGE}"\nvllm.patches = ["edit.patch"]\n'
    write_folder({"bench/device.toml": device.encode()}, pair.folder / "images")

    shutil.copytree(Path(__file__).with_name("baseline"), pair.context)
    shutil.copytree(pair.tool / "plugin", pair.context / "plugin")
    (pair.context / "patches").mkdir()
    for patch in describe(paths.BUILT_IN_PATCHES.glob("*.patch")):
        if patch.covers("vllm", spec.vllm.version):
            shutil.copy(patch.file, pair.context / "patches")
    locked = {file.name: file.version for file in lock.conda}
    pins = [f"{file.name}=={file.version}" for file in (*lock.python, *lock.vllm_build)]
    texts = {
        "conda.txt": [
            " ".join([name, f"=={locked[name]}", *rest[1:]])
            for name, *rest in map(str.split, spec.base.conda)
        ],
        "requirements.txt": [*pins, "hatchling", "pathspec", "pluggy", "trove-classifiers"],
    }
    installer = {"micromamba": Download(lock.conda_installer, is_program=True)}
    write_downloads(installer, pair.context, Packages(site))
    write_folder({name: "\n".join(lines).encode() for name, lines in texts.items()}, pair.context)
    pair.edit_patch()

    # A layer that no cache has seen, so that both builds start cold and no cache of the user's need be cleared.
    debian = ensure_os_image(connect(site), spec.base.os_image, platform)
    dockerfile = f"FROM {debian.reference}\nLABEL {LABEL}=true\nRUN echo {uuid.uuid4()} > /etc/benchmark\n"
    write_folder({"Dockerfile": dockerfile.encode()}, pair.folder / "os")
    pair.docker_build(f"--tag={OS_IMAGE}", pair.folder / "os")


def _write_site_secrets(pair: Pair, site: Site) -> None:
    ca = dict.fromkeys(
        ("PIP_CERT", "SSL_CERT_FILE", "MAMBA_SSL_VERIFY"), "/run/secrets/ca" if site.ca_file else ""
    )
    proxies = {name: site.environment.get(name, "") for name in ("http_proxy", "https_proxy", "no_proxy")}
    variables = {
        "CHANNEL": site.settings.conda_channel or "conda-forge",
        "PIP_INDEX_URL": site.settings.python_index,
        **ca,
        **proxies,
    }
    (pair.folder / "site").touch(0o600)
    (pair.folder / "site").write_text(
        "".join(f"export {n}={shlex.quote(v)}\n" for n, v in variables.items() if v)
    )
    (pair.folder / "ca").write_bytes(Path(site.ca_file).read_bytes() if site.ca_file else b"\n")
