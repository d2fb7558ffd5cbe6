"""Choose and fetch system packages with an image's own apt or dnf, which knows its sources and checks their keys."""

import email
import re
import runpy
import shlex
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path, PurePosixPath

from vllm_kiln._util.files import file_sha256
from vllm_kiln._util.masking import redact
from vllm_kiln._util.paths import IN_IMAGE_SCRIPTS
from vllm_kiln._util.platforms import Platform, parse_platform
from vllm_kiln.downloads.packages import Packages
from vllm_kiln.downloads.store import Store
from vllm_kiln.engine.client import Engine, Image
from vllm_kiln.engine.containers import Deadline, created
from vllm_kiln.engine.launch import Launch
from vllm_kiln.engine.network import MIRRORS_REMEDY, network_settings, no_route_remedy
from vllm_kiln.errors import BuildError, UnavailableError, first_few, last_lines
from vllm_kiln.host.remedies import NO_ROUTE
from vllm_kiln.locking.lock_file import SystemFile
from vllm_kiln.locking.system_snapshots import fetch_from_snapshot

_SECONDS = 3600
_RPM_NOT_THERE = re.compile(r"\b(404|410)\b|No match for argument|No package \S+ available")


class NoMirrorError(UnavailableError):
    """No source of system packages can be reached."""


class LeftTheMirrorError(UnavailableError):
    """A locked package is no longer served."""


@dataclass(frozen=True)
class _Answer:
    """What find_system.sh left behind."""

    folder: Path
    output: str
    succeeded: bool

    def lines_of(self, name: str) -> list[str]:
        path = self.folder / name
        return path.read_text(encoding="utf-8").splitlines() if path.exists() else []

    def lacks(self, file: SystemFile) -> bool:
        """Whether a mirror answered that it does not have the file."""
        if file.file.endswith(".deb"):
            return file.file in self.lines_of("absent")
        package = file.file.removesuffix(".rpm")
        return any(package in line and _RPM_NOT_THERE.search(line) for line in self.output.splitlines())


@dataclass(frozen=True)
class PackageManager:
    engine: Engine
    image: Image
    device: str
    is_plain_debian: bool = False
    """The image has nothing from a vendor or from the user, so only Debian's own apt runs in it."""

    def resolve(
        self, lists: Sequence[Sequence[str]], from_nothing: Platform | None = None
    ) -> list[list[SystemFile]]:
        """For each list of `apt=NAME` and `dnf=NAME`, the files that the image needs, or that an empty system does."""
        empty = ""
        if from_nothing:
            empty = f'Dir::State::status "/dev/null"; APT::Architecture "{from_nothing.architecture}";'
        with self._run(["resolve", *map(" ".join, lists)], empty) as answer:
            self._check_indexes(answer)
            if not answer.succeeded:
                raise BuildError(
                    f"The system packages of {self.device} cannot be chosen:\n{last_lines(answer.output, 8)}",
                    "Check the names under [system], and that the base's sources have them.",
                )
            return [
                sorted(set(self._files_in(answer.folder / str(number))), key=lambda file: file.file)
                for number in range(1, len(lists) + 1)
            ]

    def _check_indexes(self, answer: _Answer) -> None:
        """Without the security index, apt would choose older packages that have known holes."""
        sources = [line.split(maxsplit=2) for line in answer.lines_of("indexes")]
        if not sources:  # The image uses dnf, or nothing was asked of apt.
            return
        security = f"{self._release.get('VERSION_CODENAME')}-security"
        states = {state for state, suite, _ in sources if suite == security}
        if "read" not in states and (states or self.is_plain_debian):
            complaints = [line for line in answer.output.splitlines() if line.startswith(("E:", "W:"))]
            problem = f"The index of security updates, {security}, is missing or not valid now."
            raise UnavailableError(
                "\n".join([f"{problem} So the system of {self.device} was not locked.", *complaints[:6]]),
                "Check the engine's clock, and that the mirror is up to date. If Debian's security archive is "
                "at another URL, set mirrors.system.debian-security in kiln.toml (docs/reference/settings.md).",
            )
        warning = "warning: The lock may lack the newest updates."
        if not states:
            self.engine.site.progress.note(f"{warning} The base has no source for {security}.")
        for state, suite, archive in sources:
            if state == "unread":
                self.engine.site.progress.note(f"{warning} apt could not use {suite} from {archive}.")

    def fetch(self, files: Sequence[SystemFile]) -> None:
        """Afterwards the store has each file with its locked bytes."""
        store = Packages(self.engine.site)
        with self._run(["fetch", *(file.file for file in files)]) as answer:
            for file in files:
                self._take(file, answer.folder / PurePosixPath(file.file).name)
            lacking = store.lacking(files)
            gone = [file for file in lacking if answer.lacks(file)]
        if gone:
            self._recover(gone)
        if store.lacking(lacking):
            raise UnavailableError(
                f"System packages cannot be fetched:\n{last_lines(answer.output, 6)}", MIRRORS_REMEDY
            )

    def _take(self, file: SystemFile, download: Path) -> None:
        if not download.is_file():
            return
        found = Store(self.engine.site).add(download)
        if found != file.sha256:
            raise BuildError(
                f"The system package {file.name} {file.version} has the hash {found} on the mirror, "
                f"but {file.sha256} is locked.",
                f"Use another mirror. If you trust this one: {self._how_to_lock_again}",
            )

    def _recover(self, gone: Sequence[SystemFile]) -> None:
        """Get the files that have left the mirror from a snapshot service."""
        site = self.engine.site
        remedy = f"{self._how_to_lock_again} To keep the locked version, "
        reason = ""
        if self._release.get("ID") == "debian":
            try:
                fetch_from_snapshot(gone, site)
            except UnavailableError as error:
                reason = f"\n{error.problem}"
            else:
                return
            remedy += "name a snapshot service in mirrors.debian_snapshot, or "
        names = [f"{file.name} {file.version}" for file in Packages(site).lacking(gone)]
        if len(names) == 1:
            problem = f"The system package {names[0]} is locked, but has left the mirror."
        else:
            problem = f"The system packages {first_few(names, 4)} are locked, but have left the mirror."
        raise LeftTheMirrorError(
            f"{problem} That happens when an update replaces a package.{reason}",
            f"{remedy}build with --offline from an archive of the inputs (docs/reference/locks.md).",
        )

    @property
    def _how_to_lock_again(self) -> str:
        return f"Run `lock --device {self.device} --upgrade-package os` and commit the result."

    def _files_in(self, folder: Path) -> Iterator[SystemFile]:
        for index in folder.glob("Packages"):
            stanzas = map(email.message_from_string, index.read_text(encoding="utf-8").strip().split("\n\n"))
            # Several sources may have the same version.
            packages = {
                (stanza["Package"], stanza["Architecture"]): stanza
                for stanza in stanzas
                if stanza["Filename"]
            }
            for stanza in packages.values():
                yield SystemFile(
                    name=stanza["Package"],
                    version=stanza["Version"],
                    file=stanza["Filename"].removeprefix("./"),
                    sha256=stanza["SHA256"],
                )
        for path in folder.glob("*.rpm"):
            name, version, release = path.stem.rpartition(".")[0].rsplit("-", 2)
            Store(self.engine.site).add(path)
            yield SystemFile(
                name=name, version=f"{version}-{release}", file=path.name, sha256=file_sha256(path)
            )

    @contextmanager
    def _run(self, arguments: Sequence[str], apt_settings: str = "") -> Iterator[_Answer]:
        site = self.engine.site
        network = site.settings.build_network
        with site.cache.scratch() as folder:
            copies = {}
            for number, (name, content) in enumerate(self._settings(apt_settings).items()):
                copies[f"/{name}"] = folder / f"given-{number}"
                copies[f"/{name}"].write_bytes(content)
            try:
                answer = self._run_on(network, arguments, copies, folder)
            except NoMirrorError:
                # Any other image may run somebody else's code, which gets the host's network only by the setting.
                if network != "default" or not self.is_plain_debian:
                    raise
                site.progress.note(
                    "Debian's apt found no route out of Docker's network, so it now tries the host's."
                )
                answer = self._run_on("host", arguments, copies, folder)
            yield answer

    def _run_on(
        self, network: str, arguments: Sequence[str], copies: Mapping[str, Path], folder: Path
    ) -> _Answer:
        site = self.engine.site
        _, proxies = network_settings(site)
        launch = Launch(
            self.image.id,
            "system",
            ["/inputs/find_system.sh", *arguments],
            "sh",
            proxies,
            copies=copies,
            user="0",
            platform=self.image.platform,
            network=network,
        )
        with created(self.engine, launch) as container:
            output = container.start()
            succeeded = container.wait(Deadline(_SECONDS)) == 0
            output = redact(output + container.logs())  # Some of apt's messages have the mirror's password.
            site.cache.new_log(self.device, "system").write(output)
            if not succeeded and NO_ROUTE.search(output):
                problem = f"No source of system packages can be reached:\n{last_lines(output, 6)}"
                raise NoMirrorError(problem, no_route_remedy(network))
            container.copy_out("/outputs", folder)
        return _Answer(folder / "outputs", output, succeeded)

    @cached_property
    def _own_files(self) -> dict[str, str]:
        """The image's os-release and package sources, by their paths with no leading slash."""
        files = {}
        with created(self.engine, Launch(self.image.id, "read", (), "never-started")) as container:
            for place in ("/usr/lib/os-release", "/etc/os-release", "/etc/apt", "/etc/yum.repos.d"):
                for name, content in container.read_tree(place):
                    files[name.removeprefix("/")] = content.decode(errors="replace")
        return files

    @cached_property
    def _release(self) -> dict[str, str]:
        text = self._own_files.get("etc/os-release") or self._own_files.get("usr/lib/os-release", "ID=linux")
        words = [word for line in text.splitlines() for word in shlex.split(line, comments=True)]
        return dict(word.partition("=")[::2] for word in words)

    def _settings(self, apt_settings: str) -> dict[str, bytes]:
        """The files that point the container at the site's mirrors, by their paths in it."""
        site = self.engine.site
        rules = runpy.run_path(str(IN_IMAGE_SCRIPTS / "install_system.py"))
        own = self._own_files
        release = self._release
        mirrors = {"dnf": site.settings.dnf_mirror, **site.settings.system_mirrors}
        mirrors = {name: address.rstrip("/") for name, address in mirrors.items() if address}
        sources = _named(own, r"etc/apt/(sources\.list|sources\.list\.d/[^/]+\.(list|sources))")
        sources = rules["mirrored_apt_sources"](
            sources, mirrors, release, parse_platform(self.image.platform).machine
        )
        repositories = _named(own, r"etc/yum\.repos\.d/([^/]+\.repo)")
        repositories = rules["mirrored_dnf_files"](repositories, mirrors, release["ID"].lower())
        apt_settings += (
            'APT::Sandbox::User "root"; Acquire { Languages "none"; Retries "1"; http::Timeout "20"; };'
        )
        if site.ca_file:
            apt_settings += 'Acquire::https::CAInfo "/inputs/ca.pem";'
        texts = {"etc/apt/apt.conf.d/99kiln": apt_settings + "\n"}
        for name, text in sources.items():
            folder = "etc/apt" if name == "sources.list" else "etc/apt/sources.list.d"
            texts[f"{folder}/{name}"] = text
        for name, text in repositories.items():
            texts[f"etc/yum.repos.d/{name}"] = text
        return {
            "inputs/find_system.sh": (IN_IMAGE_SCRIPTS / "find_system.sh").read_bytes(),
            "inputs/ca.pem": Path(site.ca_file).read_bytes() if site.ca_file else b"",
            **{name: text.encode() for name, text in texts.items()},
        }


def _named(files: Mapping[str, str], pattern: str) -> dict[str, str]:
    return {PurePosixPath(name).name: text for name, text in files.items() if re.fullmatch(pattern, name)}
