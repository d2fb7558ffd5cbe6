"""The OS image under `Dockerfile.base`: found, pulled, or made from Debian's packages."""

import os
import re
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path

from filelock import FileLock

from vllm_kiln._util.platforms import Platform
from vllm_kiln._util.processes import run_streaming
from vllm_kiln.engine.client import Engine, Image
from vllm_kiln.engine.transfers import pull_image, pull_within_a_step
from vllm_kiln.errors import UnavailableError, last_lines
from vllm_kiln.site.site import Site

_DEBIAN = re.compile(r"debian:([a-z]+)(-slim)?")
_KEYRING = "usr/share/keyrings/debian-archive-keyring.gpg"
# What mmdebstrap copies from the host or from its own options.
_HOST_TRACES = ("etc/hostname", "etc/resolv.conf", "etc/apt/apt.conf.d/99mmdebstrap")


def ensure_os_image(engine: Engine, reference: str, platform: Platform) -> Image:
    debian = _DEBIAN.fullmatch(reference)
    site = engine.site
    home_made = f"vllm-kiln/os:{debian[1]}-{platform.architecture}" if debian else reference
    with FileLock(site.cache.folder("guards") / "os-image"):
        for image in (engine.find(home_made), engine.local(reference, str(platform))):
            if image and image.platform == str(platform):
                return image
        if not debian:
            return pull_image(engine, reference, str(platform))
        with site.progress.step(f"Get the OS image {reference}", "base"):
            try:
                return pull_within_a_step(engine, reference, str(platform))
            except UnavailableError as error:
                not_pulled = error.problem
            site.progress.note(f"No registry gave {reference}, so it is made from Debian's packages.")
            try:
                return _make_debian(engine, debian[1], home_made, platform)
            except UnavailableError as error:
                raise UnavailableError(f"{not_pulled}\n{error.problem}", error.remedy) from None


def _make_debian(engine: Engine, suite: str, tag: str, platform: Platform) -> Image:
    if str(platform) != engine.platform:
        raise UnavailableError(
            f"An OS image for {platform} can be made only on such a machine.", _remedy(suite)
        )
    site = engine.site
    log = site.cache.new_log("os", "mmdebstrap")
    # Not in the cache: apt drops to a user who may be unable to enter the home folder.
    with site.cache.scratch(for_all_users=True) as folder, tempfile.TemporaryFile() as mirrors:
        archive = folder / "root.tar"
        tools = _mmdebstrap_root(suite, site)
        command = ["mmdebstrap", *_options(tools, site), suite, str(archive)]
        if site.settings.apt_mirror:
            # A mirror is given on standard input, where `ps` cannot show its password.
            mirrors.write(f"deb {site.settings.apt_mirror} {suite} main\n".encode())
            mirrors.seek(0)
            command.append("-")
        environment = {
            **site.environment,
            "PATH": f"{site.environment.get('PATH', os.defpath)}:{tools}/usr/bin",
        }
        if run_streaming(command, log.write, stdin=mirrors, environment=environment):
            raise UnavailableError(
                f"mmdebstrap could not make Debian {suite}:\n{last_lines(log.text(), 12)}",
                f"Log: {log.path}\nIt needs root, or the uidmap package; and a Debian mirror (mirrors.system.debian in "
                f"kiln.toml). {_remedy(suite)}",
            )
        repository, _, version = tag.rpartition(":")
        engine.api.import_image_from_file(str(archive), repository, version, changes=['CMD ["bash"]'])
    if image := engine.find(tag):
        return image
    raise UnavailableError("The engine did not take the OS image.", "Check its disk space.")


def _options(tools: Path, site: Site) -> list[str]:
    traces = list(_HOST_TRACES)
    if site.settings.apt_mirror:
        traces.append("etc/apt/sources.list")
    options = ["--variant=apt", "--include=ca-certificates", "--aptopt=Acquire::Retries 3"]
    options += [
        f"--dpkgopt=path-exclude=/usr/share/{folder}/*" for folder in ("doc", "info", "locale", "man")
    ]
    options.append("--dpkgopt=path-include=/usr/share/doc/*/copyright")
    options.append("--customize-hook=rm -f " + " ".join(f'"$1/{trace}"' for trace in traces))
    if site.settings.ca_bundles:
        options += [
            f'--aptopt=Acquire::https::CAInfo "{site.ca_file}"',
            "--aptopt=APT::Sandbox::User root",
        ]
    if not Path("/", _KEYRING).exists():
        options.append(f"--keyring={tools / _KEYRING}")
    return options


def _mmdebstrap_root(suite: str, site: Site) -> Path:
    """Return the folder that contains whatever the host lacks. Nothing is installed on the host."""
    root = site.cache.folder("host-programs") / "mmdebstrap"
    lacking = []
    if not shutil.which("mmdebstrap"):
        lacking.append("mmdebstrap")
    if not Path("/", _KEYRING).exists():
        lacking.append("debian-archive-keyring")
    if not lacking or root.exists():
        return root
    if not (shutil.which("apt-get") and shutil.which("perl")):
        raise UnavailableError(
            "Making an OS image needs mmdebstrap, or apt and perl to fetch it.", _remedy(suite)
        )
    unpack_debian_packages(lacking, root, _remedy(suite), site)
    return root


def _remedy(suite: str) -> str:
    return f"Or bring debian:{suite}-slim from another machine with `docker save` and `docker load`."


def unpack_debian_packages(names: Sequence[str], root: Path, remedy: str, site: Site) -> None:
    with site.cache.scratch() as folder:
        (folder / "lists/partial").mkdir(parents=True)
        apt = ["apt-get", "-q", "-o", f"Dir::State::lists={folder}/lists", "-o", f"Dir::Cache={folder}"]
        site.run([*apt, "update"])  # One dead source among the host's fails this, harmlessly.
        exit_code, output = site.run([*apt, "download", *names], folder)
        for package in folder.glob("*.deb"):
            if exit_code == 0:
                exit_code = site.run(["dpkg-deb", "--extract", str(package), f"{folder}/root"])[0]
        if exit_code:
            raise UnavailableError(
                f"apt could not fetch {', '.join(names)}:\n{last_lines(output, 6)}", remedy
            )
        shutil.move(folder / "root", root)
