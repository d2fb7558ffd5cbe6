"""The real `cpu` image on current Docker, which most users have. CI runs these."""

import json

import pytest

from support.devices import docker, run_kiln, run_python
from support.engine import build_rendered

pytestmark = pytest.mark.engines("containerd")
# Each builder leaves its own traces in these, or fills them when a container starts.
ALL_FILES = """
import hashlib, json, os, stat
skipped = {"/dev", "/proc", "/sys", "/etc/hostname", "/etc/hosts", "/etc/resolv.conf", "/opt/kiln/lock.json"}
for folder, folders, files in os.walk("/"):
    folders[:] = [name for name in folders if os.path.join(folder, name) not in skipped]
    for path in {os.path.join(folder, name) for name in folders + files} - skipped:
        status = os.lstat(path)
        content = os.readlink(path) if stat.S_ISLNK(status.st_mode) else ""
        if stat.S_ISREG(status.st_mode):
            content = hashlib.file_digest(open(path, "rb"), "sha256").hexdigest()
        print(path, oct(status.st_mode), status.st_uid, status.st_gid, content)
lock = json.load(open("/opt/kiln/lock.json"))
print("the lock, apart from the OS", json.dumps({**lock, "system": None}, sort_keys=True))
"""
SETTINGS = ("User", "Env", "WorkingDir", "Entrypoint", "Cmd", "ExposedPorts", "Volumes", "Healthcheck")


@pytest.fixture(scope="module")
def cpu(engine, tmp_path_factory):
    """Each step runs on this engine, whatever the machine's own has made."""
    report = tmp_path_factory.mktemp("cpu") / "report.json"
    run_kiln("--device=cpu", "--locked", "--no-cache", "--report", report)
    return json.loads(report.read_text())["images"][0]


def configuration(image):
    return json.loads(docker("inspect", "--format={{json .Config}}", image))


def test_it_passes_the_smoke_test(engine, cpu):
    assert cpu["evidence"] == "cpu"
    assert "Paris" in cpu["answer"]["text"]


def test_its_dockerfile_gives_the_same_files_and_configuration(engine, cpu, tmp_path):
    run_kiln("render", "--device=cpu", "--locked", "--engine=buildkit", "--out", tmp_path)
    ours = configuration(cpu["id"])
    build_rendered(
        tmp_path / "cpu", "plain:1", "buildkit", ours["Labels"]["org.opencontainers.image.base.name"]
    )
    plain = configuration("plain:1")

    files = [set(run_python(image, ALL_FILES, user="0").splitlines()) for image in (cpu["id"], "plain:1")]
    assert len(files[0]) > 40_000
    assert sorted(files[0] ^ files[1]) == []
    for key in SETTINGS:
        assert (plain.get(key) or None) == (ours.get(key) or None), key
    del plain["Labels"]["io.vllm-kiln.layer"]  # It is the OS image's.
    assert plain["Labels"].items() <= ours["Labels"].items()
