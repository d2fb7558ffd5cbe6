"""The OS image under `Dockerfile.base`: found, pulled, or made from Debian's packages."""

from __future__ import annotations

import os
import re
import shutil
import tempfile
from pathlib import Path

import docker
from filelock import FileLock

from vllm_kiln.downloads.debian_packages import unpack_debian_packages
from vllm_kiln.engine.client import Image, find_image
from vllm_kiln.engine.pulling import local_image, pull_image
from vllm_kiln.errors import UnavailableError, last_lines
from vllm_kiln.leftovers import scratch_folder
from vllm_kiln.paths import cache_folder
from vllm_kiln.platforms import Platform
from vllm_kiln.processes import run_streaming
from vllm_kiln.progress import Progress, StepLog
from vllm_kiln.site.settings import Site

_DEBIAN = re.compile(r"debian:([a-z]+)(-slim)?")
_KEYRING = "usr/share/keyrings/debian-archive-keyring.gpg"
# What mmdebstrap copies from the host or from its own options.
_HOST_TRACES = ("etc/hostname", "etc/resolv.conf", "etc/apt/apt.conf.d/99mmdebstrap")


def ensure_os_image(
    client: docker.DockerClient, reference: str, platform: Platform, site: Site, progress: Progress
) -> Image:
    debian = _DEBIAN.fullmatch(reference)
    home_made = f"vllm-kiln/os:{debian[1]}-{platform.architecture}" if debian else reference
    with FileLock(cache_folder("guards") / "os-image"):
        for image in (find_image(client, home_made), local_image(client, reference, site)):
            if image and image.platform == str(platform):
                return image
        try:
            return pull_image(client, reference, str(platform), site, progress)
        except UnavailableError as error:
            if not debian:
                raise
            progress.note(f"{error.problem}\nMaking it from Debian's packages instead.")
        with progress.step(f"Make the OS image {home_made}", "base"):
            return _make_debian(client, debian[1], home_made, platform, site, progress)


def _make_debian(
    client: docker.DockerClient, suite: str, tag: str, platform: Platform, site: Site, progress: Progress
) -> Image:
    if platform.architecture != client.version()["Arch"]:
        raise UnavailableError(
            f"An OS image for {platform} can be made only on such a machine.", _remedy(suite)
        )
    log = StepLog("os", "mmdebstrap", progress)
    # Not in the cache: apt drops to a user who may be unable to enter the home folder.
    with scratch_folder(for_all_users=True) as folder, tempfile.TemporaryFile() as mirrors:
        archive = folder / "root.tar"
        tools = _mmdebstrap_root(suite)
        mirrors.write(f"deb {site.apt_mirror} {suite} main\n".encode() if site.apt_mirror else b"")
        mirrors.seek(0)
        # A mirror is given on standard input, where `ps` cannot show its password.
        command = [
            "mmdebstrap",
            *_options(tools, site),
            suite,
            str(archive),
            *(["-"] if site.apt_mirror else []),
        ]
        environment = {**os.environ, "PATH": os.pathsep.join([*os.get_exec_path(), str(tools / "usr/bin")])}
        if run_streaming(command, log.write, stdin=mirrors, environment=environment):
            raise UnavailableError(
                f"mmdebstrap could not make Debian {suite}:\n{last_lines(log.text(), 12)}",
                f"Log: {log.path}\nIt needs root, or the uidmap package; and a Debian mirror (mirrors.apt in "
                f"kiln.toml). {_remedy(suite)}",
            )
        repository, _, version = tag.rpartition(":")
        client.api.import_image_from_file(str(archive), repository, version, changes=['CMD ["bash"]'])
    if image := find_image(client, tag):
        return image
    raise UnavailableError("The engine did not take the OS image.", "Check its disk space.")


def _options(tools: Path, site: Site) -> list[str]:
    traces = [*_HOST_TRACES, *(["etc/apt/sources.list"] if site.apt_mirror else [])]
    options = ["--variant=apt", "--include=ca-certificates", "--aptopt=Acquire::Retries 3"]
    options += [
        f"--dpkgopt=path-exclude=/usr/share/{folder}/*" for folder in ("doc", "info", "locale", "man")
    ]
    options.append("--dpkgopt=path-include=/usr/share/doc/*/copyright")
    options.append("--customize-hook=rm -f " + " ".join(f'"$1/{trace}"' for trace in traces))
    if site.ca_bundles:
        options += [
            f'--aptopt=Acquire::https::CAInfo "{os.environ["SSL_CERT_FILE"]}"',
            "--aptopt=APT::Sandbox::User root",
        ]
    if not Path("/", _KEYRING).exists():
        options.append(f"--keyring={tools / _KEYRING}")
    return options


def _mmdebstrap_root(suite: str) -> Path:
    """Return the folder that holds whatever the host lacks. Nothing is installed on the host."""
    root = cache_folder("programs") / "mmdebstrap"
    lacking = [] if shutil.which("mmdebstrap") else ["mmdebstrap"]
    lacking += [] if Path("/", _KEYRING).exists() else ["debian-archive-keyring"]
    if not lacking or root.exists():
        return root
    if not (shutil.which("apt-get") and shutil.which("perl")):
        raise UnavailableError(
            "Making an OS image needs mmdebstrap, or apt and perl to fetch it.", _remedy(suite)
        )
    unpack_debian_packages(lacking, root, _remedy(suite))
    return root


def _remedy(suite: str) -> str:
    return f"Or bring debian:{suite}-slim from another machine with `docker save` and `docker load`."
