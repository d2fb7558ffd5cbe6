"""`upgrade` with real builds. The stub cannot serve, so what passes here does so with --no-smoke."""

import json
import signal
import subprocess

import pytest

from support.devices import KILN, docker, run_kiln, run_python
from support.engine import build
from support.git_host import GitHost, Repository
from support.mirror import tarball, vllm_release, vllm_tree
from support.upgrades import Weekly
from vllm_kiln import Kiln, SmokeError
from vllm_kiln.proving.history import History

# With no card its smoke test is not tried, and evidence is `static`.
DEVICE = """\ufeff# Ours.\r
extends = "fixture"\r
vllm.version  = '0.32.0'  # Kept.\r
hardware = { name = "Fake card", card_nodes = ["/dev/fake{n}"] }\r
smoke.needs_card = true\r
""".encode()
TO = ("--vllm", "0.32.1")


@pytest.fixture
def folder(images, mirror):
    mirror.publish(vllm_release("0.32.1", ["kiln-fixture-web"]))
    folder = images.add("moving", "", {"device.toml": DEVICE})
    (folder / "linux-amd64.lock").write_bytes((images.path / "fixture/linux-amd64.lock").read_bytes())
    return folder


@pytest.mark.large
def test_nothing_moves_until_all_has_passed(images, folder, repo, monkeypatch):
    _, old = build(images, "moving", "--no-smoke")
    upgrade = ["upgrade", "--images", images, "--device", "moving", *TO]

    def state():
        published = Kiln(images).publish("moving", repo, candidate=True).images[0].id
        latest = docker("inspect", "--format={{.Id}}", "vllm-kiln/moving:latest")
        return {file.name: file.read_bytes() for file in folder.iterdir()}, latest, published

    before = state()
    with subprocess.Popen([*KILN, *upgrade], stderr=subprocess.PIPE, text=True) as process:
        next(line for line in process.stderr if line.startswith("Build the "))
        process.send_signal(signal.SIGTERM)
        process.communicate()
    assert (process.returncode, state()) == (130, before)

    with pytest.raises(SmokeError, match="`cpu` is required"):
        Kiln(images).upgrade("moving", vllm="0.32.1")
    with monkeypatch.context() as patch:
        patch.setattr(History, "remember_build", lambda *_: signal.raise_signal(signal.SIGINT))
        with pytest.raises(KeyboardInterrupt):
            Kiln(images).upgrade("moving", vllm="0.32.1", no_smoke=True)
    assert state() == before

    output = run_kiln(*upgrade, "--require=static", "--json", env={"CI": "true"})
    result = json.loads(output[output.index("{\n") :])
    new = result["evidence"]
    assert (result["status"], result["size"]) == ("upgraded", {"before": old["size"], "after": new["size"]})
    assert run_python(new["id"], "import importlib.metadata as m; print(m.version('vllm'))") == "0.32.1+stub"
    files, latest, published = state()
    assert (files["device.toml"], latest, published) == (
        DEVICE.replace(b"32.0", b"32.1"),
        new["id"],
        new["id"],
    )
    output, again = build(images, "moving", "--locked", "--no-smoke")
    assert (again["id"], again["inputs"], "Build the" in output) == (new["id"], new["inputs"], False)


@pytest.mark.large
@pytest.mark.parametrize("service", ["github", "gitlab"])
def test_the_weekly_jobs_propose_the_upgrade(images, folder, tmp_path, service):
    weekly = Weekly(tmp_path, images, KILN_UPGRADE_OPTIONS="--vllm 0.32.1 --no-smoke", KILN_DEVICES="moving")
    if service == "github":
        weekly.github("upgrade", "moving")
        weekly.github("propose")
    else:
        weekly.gitlab("upgrade")
        weekly.gitlab("propose-upgrades", KILN_UPGRADE_TOKEN="token")
    branch = "kiln-upgrade/moving-0.32.1"
    changed = weekly.git("diff", "--name-only", "main", branch).split()
    assert changed == ["my-images/moving/device.toml", "my-images/moving/linux-amd64.lock"]
    message = weekly.git("log", "-1", "--format=%B", branch)
    assert message.startswith("Upgrade `moving` from vLLM 0.32.0 to 0.32.1\n")
    assert ("\n## Packages\n" in message, "not known" in message) == (True, False)


@pytest.mark.large
def test_a_pull_request_is_in_the_image_until_a_release_has_it(images, mirror, first_build, tmp_path):
    tree = vllm_tree(["kiln-fixture-web"])
    fix = {"vllm/timeouts.py": "CONNECT = 1\nREAD = 9\nWRITE = 3\n"}
    fixed = {f"vllm-0.32.0.1/{path}": text for path, text in (tree | fix).items()}
    mirror.publish(("vllm-0.32.0.1.tar.gz", tarball(fixed, "gz")))
    folder = images.add("pulled", 'extends = "fixture"\n\n[vllm]  # Kept.\n')
    with GitHost() as host:
        host.replies["/org/vllm/pull/1.diff"] = Repository(tmp_path / "vllm", tree).commit(fix)
        added = Kiln(images).add_patch(
            "pulled", f"{host.url}/org/vllm/pull/1", base_image=first_build[1]["image"]
        )
    read_timeout = "from vllm.timeouts import READ; print(READ)"
    assert run_python(build(images, "pulled", "--no-smoke")[1]["id"], read_timeout) == "9"

    result = Kiln(images).upgrade("pulled", vllm="0.32.0.1", drop_upstream_patches=True, no_smoke=True)
    assert result.dropped_patches == ["vllm-pr-1"]
    assert run_python(result.evidence.id, read_timeout) == "9"
    assert (folder / "device.toml").read_text().endswith('# Kept.\npatches = []\nversion = "0.32.0.1"\n')
    assert added.file.exists()
    assert build(images, "pulled", "--locked", "--no-smoke")[1]["id"] == result.evidence.id
