"""Choose and fetch system packages with an image's own apt or dnf, which knows its sources and checks their keys."""

import email
import re
import runpy
import shlex
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from vllm_kiln._util.files import file_sha256
from vllm_kiln._util.paths import IN_IMAGE_SCRIPTS
from vllm_kiln._util.platforms import Platform, parse_platform
from vllm_kiln._util.remedies import NO_ROUTE
from vllm_kiln.building.builder import MIRRORS_REMEDY, TRIES_HOST_NETWORK, network_settings, no_route_remedy
from vllm_kiln.downloads.packages import Packages
from vllm_kiln.downloads.store import Store
from vllm_kiln.engine.client import Engine, Image
from vllm_kiln.engine.containers import Deadline, created
from vllm_kiln.engine.launch import Launch
from vllm_kiln.errors import BuildError, UnavailableError, last_lines
from vllm_kiln.locking.lock_file import SystemFile
from vllm_kiln.planning.context import write_folder

_SECONDS = 3600
_NOT_THERE = re.compile(r"\b(404|410)\b|No match for argument|No package \S+ available|File not found")
_UNREAD_INDEX = re.compile(r"^[WE]: (Failed to fetch .*|The repository .*)", re.MULTILINE)


class NoMirrorError(UnavailableError):
    """No source of system packages can be reached."""


class LeftTheMirrorError(UnavailableError):
    """A locked package is no longer served."""


@dataclass(frozen=True)
class PackageManager:
    engine: Engine
    image: Image
    device: str

    def resolve(
        self, lists: Sequence[Sequence[str]], from_nothing: Platform | None = None
    ) -> list[list[SystemFile]]:
        """For each list of `apt=NAME` and `dnf=NAME`, the files that the image needs, or that an empty system does."""
        empty = (
            f'Dir::State::status "/dev/null"; APT::Architecture "{from_nothing.architecture}";'
            if from_nothing
            else ""
        )
        with self._run(["resolve", *map(" ".join, lists)], empty) as (folder, output, succeeded):
            if not succeeded:
                raise BuildError(
                    f"The system packages of {self.device} cannot be chosen:\n{last_lines(output, 8)}",
                    "Check the names under [system], and that the base's sources have them.",
                )
            for failure in _UNREAD_INDEX.findall(output)[:3]:
                self.engine.site.progress.note(f"warning: The lock may lack the newest updates. {failure}")
            return [
                sorted(set(self._files_in(folder / str(number))), key=lambda file: file.file)
                for number in range(1, len(lists) + 1)
            ]

    def fetch(self, files: Sequence[SystemFile]) -> None:
        """Afterwards the store has each file with its locked bytes."""
        store = Store(self.engine.site)
        with self._run(["fetch", *(file.file for file in files)]) as (folder, output, _):
            found = {path.name: store.add(path) for path in folder.iterdir() if path.is_file()}
        for file in (it for it in files if not store.holds(it.sha256)):
            subject, name = f"The system package {file.name} {file.version}", PurePosixPath(file.file).name
            way_out = f"Run `lock --device {self.device} --upgrade-package os` and commit the result"
            if name in found:
                problem = f"{subject} has the hash {found[name]} on the mirror, but {file.sha256} is locked."
                raise BuildError(problem, f"Use another mirror. If you trust this one: {way_out}.")
            said = "\n".join(it for it in output.splitlines() if name.removesuffix(".rpm") in it)
            if _NOT_THERE.search(said):
                raise LeftTheMirrorError(
                    f"{subject} is locked, but has left the mirror. That happens when an update replaces it.",
                    f"{way_out}. To keep the locked version, name a snapshot of the archive in mirrors.system, "
                    "or build with --offline from an archive of the inputs.",
                )
        if Packages(self.engine.site).lacking(files):
            raise UnavailableError(
                f"System packages cannot be fetched:\n{last_lines(output, 6)}", MIRRORS_REMEDY
            )

    def _files_in(self, folder: Path) -> Iterator[SystemFile]:
        for index in folder.glob("Packages"):
            stanzas = map(email.message_from_string, index.read_text(encoding="utf-8").strip().split("\n\n"))
            # Several sources may have the same version.
            for it in {(it["Package"], it["Architecture"]): it for it in stanzas if it["Filename"]}.values():
                file = it["Filename"].removeprefix("./")
                yield SystemFile(name=it["Package"], version=it["Version"], file=file, sha256=it["SHA256"])
        for path in folder.glob("*.rpm"):
            name, version, release = path.stem.rpartition(".")[0].rsplit("-", 2)
            Store(self.engine.site).add(path)
            yield SystemFile(
                name=name, version=f"{version}-{release}", file=path.name, sha256=file_sha256(path)
            )

    @contextmanager
    def _run(self, arguments: Sequence[str], apt_settings: str = "") -> Iterator[tuple[Path, str, bool]]:
        """Yields what the script left, what it said, and whether it succeeded."""
        site = self.engine.site
        network, proxies = network_settings(site)
        with site.cache.scratch() as folder:
            write_folder(files := self._settings(apt_settings), folder / "given")
            for tried in (network, *["host"] * (network == "default")):
                if tried != network:
                    site.progress.note(f"The package manager {TRIES_HOST_NETWORK}")
                launch = Launch(
                    self.image.id,
                    "system",
                    ["/inputs/find_system.sh", *arguments],
                    "sh",
                    proxies,
                    copies={f"/{name}": folder / "given" / name for name in files},
                    user="0",
                    platform=self.image.platform,
                    network=tried,
                )
                with created(self.engine, launch) as container:
                    output = container.start()
                    succeeded, output = container.wait(Deadline(_SECONDS)) == 0, output + container.logs()
                    site.cache.new_log(self.device, "system").write(output)
                    if succeeded or not NO_ROUTE.search(output):
                        container.copy_out("/outputs", folder)
                        break
            else:
                problem = f"No source of system packages can be reached:\n{last_lines(output, 6)}"
                raise NoMirrorError(problem, no_route_remedy(tried))
            (folder / "outputs").mkdir(exist_ok=True)
            yield folder / "outputs", output, succeeded

    def _settings(self, apt_settings: str) -> dict[str, bytes]:
        """The files that point the container at the site's mirrors, by their paths in it."""
        site, rules = self.engine.site, runpy.run_path(str(IN_IMAGE_SCRIPTS / "install_system.py"))
        places = ("/usr/lib/os-release", "/etc/os-release", "/etc/apt", "/etc/yum.repos.d")
        with created(self.engine, Launch(self.image.id, "read", (), "never-started")) as container:
            own = {
                name[1:]: it.decode(errors="replace") for at in places for name, it in container.read_tree(at)
            }
        lines = (own.get("etc/os-release") or own.get("usr/lib/os-release", "ID=linux")).splitlines()
        release = dict(
            word.partition("=")[::2] for line in lines for word in shlex.split(line, comments=True)
        )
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
        apt_settings += 'Acquire::https::CAInfo "/inputs/ca.pem";' * bool(site.ca_file)
        texts = {
            "etc/apt/apt.conf.d/99kiln": apt_settings + "\n",
            **{
                f"etc/apt/{'sources.list.d/' * (name != 'sources.list')}{name}": it
                for name, it in sources.items()
            },
            **{f"etc/yum.repos.d/{name}": it for name, it in repositories.items()},
        }
        return {
            "inputs/find_system.sh": (IN_IMAGE_SCRIPTS / "find_system.sh").read_bytes(),
            "inputs/ca.pem": Path(site.ca_file).read_bytes() if site.ca_file else b"",
            **{name: text.encode() for name, text in texts.items()},
        }


def _named(files: Mapping[str, str], pattern: str) -> dict[str, str]:
    return {PurePosixPath(name).name: text for name, text in files.items() if re.fullmatch(pattern, name)}
