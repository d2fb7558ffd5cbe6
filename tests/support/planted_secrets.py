"""Made-up secrets, put in each place where a user can put one, and a search for them."""

import base64
import gzip
import io
import json
import random
import string
import tarfile
import zipfile
from pathlib import Path
from urllib.parse import quote

NAMES = ("SECRET_KEY", "PGPASSWORD", "GITHUB_PAT", "SLACK_TOKEN", "AWS_SECRET_ACCESS_KEY", "DB_PASS")
JSON_KEYS = ("s3_secret_access_key", "password", "apiKey", "auth_token")
PARAMETERS = ("token", "access_token", "X-Amz-Credential", "api_key")


class Planter:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.places = {}

    def secret(self, place):
        letters = string.ascii_letters + string.digits
        alphabet = self.random.choice([string.digits, string.ascii_lowercase, letters, letters + "._"])
        value = "".join(self.random.choices(alphabet, k=self.random.randint(14, 30)))
        self.places[value] = place
        return value

    def url(self, place, location):
        return f"https://me:{self.secret(place)}@{location}"

    def environment(self):
        variables = {name: self.secret(f"the variable {name}") for name in (*NAMES, "VLLM_API_KEY")}
        variables["OTEL_EXPORTER_OTLP_HEADERS"] = f"Authorization=Bearer {self.secret('a header')}"
        variables["ftp_proxy"] = self.url("a proxy", "127.0.0.1:9")
        return variables

    def flags(self):
        """For after `--`."""
        config = {"store": {self.random.choice(JSON_KEYS): self.secret("a JSON flag")}}
        parameter = f"{self.random.choice(PARAMETERS)}={self.secret('a parameter')}"
        endpoint = self.url("a flag's URL", "127.0.0.1:9/traces")
        return [
            *("--api-key", self.secret("--api-key")),
            *("--model-loader-extra-config", json.dumps(config)),
            f"--kv-transfer-config.extra.{self.random.choice(JSON_KEYS)}={self.secret('a dotted flag')}",
            f"--otlp-traces-endpoint={endpoint}?{parameter}",
        ]

    def stray_files(self, folder=""):
        """What lies beside a device's files, and that nothing names."""
        names = (".env", "passwords.txt", "secrets.toml", "login.in", "kiln.toml.bak")
        return {folder + name: f'password = "{self.secret(folder + name)}"\n' for name in names}

    def fill_home(self, home):
        files = {
            ".netrc": f"machine other.invalid login me password {self.secret('netrc')}\n",
            ".config/pip/pip.conf": f"[global]\nindex-url = {self.url('pip.conf', '127.0.0.1:9/simple')}\n",
            ".config/uv/uv.toml": f'index-url = "{self.url("uv.toml", "127.0.0.1:9/simple")}"\n',
        }
        for name, text in files.items():
            (home / name).parent.mkdir(parents=True, exist_ok=True)
            (home / name).write_text(text)

    def found_in(self, name, content):
        """Each secret in those bytes, or in an archive in them, as a sentence that says where."""
        found = [
            f"{place} is in {name}"
            for value, place in self.places.items()
            if any(form in content for form in _forms(value))
        ]
        for member, inner in _members(content):
            found += self.found_in(f"{name}:{member}", inner)
        return found

    def found_under(self, *paths):
        files = [file for path in map(Path, paths) for file in (path, *path.rglob("*")) if file.is_file()]
        assert files
        return [leak for file in files for leak in self.found_in(str(file), file.read_bytes())]


def _forms(value):
    """As it is, in a URL, and in a Basic login."""
    return {value.encode(), quote(value).encode(), base64.b64encode(f"me:{value}".encode())[4:-4]}


def _members(content):
    if content.startswith(b"\x1f\x8b\x08"):
        yield "unzipped", gzip.decompress(content)
    elif content.startswith(b"PK\x03\x04"):
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            yield from ((name, archive.read(name)) for name in archive.namelist())
    elif content[257:262] == b"ustar":
        with tarfile.open(fileobj=io.BytesIO(content)) as archive:
            for member in filter(tarfile.TarInfo.isfile, archive):
                inner = archive.extractfile(member).read()
                if inner.startswith(
                    (b"\x1f\x8b\x08", b"PK\x03\x04")
                ):  # The others were searched with the whole.
                    yield member.name, inner
