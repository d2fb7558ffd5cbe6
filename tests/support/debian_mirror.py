"""A Debian mirror and a snapshot service in one server on loopback. Its indexes are not signed."""

import hashlib
import json
import time
from email.utils import formatdate
from urllib.parse import unquote

from support.mirror import PASSWORD, Mirror
from vllm_kiln.locking.lock_file import SystemFile, lock_text, read_lock

DAY = 86400


def package(name, version, architecture="all"):
    """The lock's entry, and the file's bytes."""
    content = f"{name} {version} {architecture}".encode()
    path = f"pool/main/{name}_{version.rpartition(':')[2]}_{architecture}.deb"
    sha256 = hashlib.sha256(content).hexdigest()
    return SystemFile(name=name, version=version, file=path, sha256=sha256), content


def pin_the_os(path):
    """Add to a lock what `lock` adds where it has an engine."""
    lock = read_lock(path)
    system = lock.system.model_copy(update={"os_packages": [package("libc6", "1")[0]]})
    path.write_text(lock_text(lock.model_copy(update={"system": system})))


class DebianMirror(Mirror):
    def __init__(self, folder):
        super().__init__(folder)
        self.address = f"https://builder:{PASSWORD}@{self.host}"

    def answer(self, path):
        content = self.files.get(unquote(path))
        return None if content is None else ("application/octet-stream", content)

    def keep_in_snapshot(self, file, content, architecture="all"):
        sha1 = hashlib.sha1(content).hexdigest()
        self.files[f"/file/{sha1}"] = content
        path = f"/mr/binary/{file.name}/{file.version}/binfiles"
        listing = json.loads(self.files.get(path, '{"result": []}'))
        listing["result"].append({"architecture": architecture, "hash": sha1})
        self.files[path] = json.dumps(listing).encode()

    def publish_suite(self, archive, suite, files, age_in_days=0):
        """Its Release file is valid for a week."""
        index = "".join(
            f"Package: {file.name}\nVersion: {file.version}\nArchitecture: all\n"
            f"Filename: {file.file}\nSize: 1\nSHA256: {file.sha256}\n\n"
            for file in files
        ).encode()
        made = time.time() - age_in_days * DAY
        release = (
            f"Codename: {suite}\nComponents: main\nArchitectures: all\n"
            f"Date: {formatdate(made, usegmt=True)}\nValid-Until: {formatdate(made + 7 * DAY, usegmt=True)}\n"
            f"SHA256:\n {hashlib.sha256(index).hexdigest()} {len(index)} main/binary-all/Packages\n"
        )
        self.files[f"/{archive}/dists/{suite}/Release"] = release.encode()
        self.files[f"/{archive}/dists/{suite}/main/binary-all/Packages"] = index
