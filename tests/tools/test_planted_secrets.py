"""No secret reaches anything that a command writes or prints. tests/engine has the commands that need an engine."""

import gzip
import os
from pathlib import Path

import pytest

from support.mirror import PASSWORD, wheel
from support.planted_secrets import Planter
from vllm_kiln._util import masking
from vllm_kiln.offline.sources import source_members

DEVICE = """
    # env.HF_TOKEN = "{commented}"
    base = {{ image = "card", python = "3.12", glibc = "2.35" }}
    vllm = {{ version = "0.32.0", source = "base" }}
    python.packages = ["web", "{address}"]
    python.requirements = ["requirements.txt"]
    ci.runner = ["ours"]
"""


@pytest.fixture(params=range(3))
def planter(request, images, site_mirror, host, monkeypatch):
    monkeypatch.setattr(masking, "_secrets", set())
    planter = Planter(request.param)
    password = planter.secret("the mirror's login, in kiln.toml, the device file and the requirements")
    site_mirror.login = f"me:{password}"
    settings = Path(os.environ["KILN_CONFIG"])
    settings.write_text(settings.read_text().replace(f"builder:{PASSWORD}", site_mirror.login))
    for name in ("web", "listed", "required"):
        site_mirror.publish(wheel(name, "1.0"))
    site_mirror.publish(wheel("uv", "0.13.0"))
    mirror = f"https://{site_mirror.login}@{site_mirror.host}"
    text = DEVICE.format(
        commented=planter.secret("a comment"), address=f"{mirror}/files/listed-1.0-py3-none-any.whl"
    )
    requirements = f"--index-url {mirror}/simple\n{mirror}/files/required-1.0-py3-none-any.whl\n"
    images.add("mine", text, {"requirements.txt": requirements, **planter.stray_files()})
    planter.fill_home(Path(os.environ["HOME"]))
    for name, value in planter.environment().items():
        monkeypatch.setenv(name, value)
    return planter


def test_nothing_that_is_written_or_printed_holds_a_secret(planter, kiln, images, tmp_path, monkeypatch):
    out = tmp_path / "out"
    out.mkdir()
    monkeypatch.chdir(out)
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(out / "summary.md"))
    mine = ("--images", images, "--device=mine")
    commands = [
        (0, "lock", *mine),
        (0, "render", *mine, "--out", out / "rendered"),
        (0, "matrix", *mine),
        (0, "show", *mine),
        (0, "show", *mine, "--json"),
        (0, "init", "--images", out / "new", "child", "--extends=cpu"),
        (3, "build", *mine, "--report", out / "report.json", "--", *planter.flags()),  # There is no engine.
    ]
    for form in ("docker", "compose", "k8s"):
        commands.append((0, "serve", *mine, "--model=a/b", f"--print={form}", "--", *planter.flags()))
    for number, (code, *words) in enumerate(commands):
        outcome = kiln(*words)
        assert outcome.code == code, outcome.err
        (out / f"{number}-{words[0]}.txt").write_text(outcome.out + outcome.err)

    members, _ = source_members(images.load("mine"), tmp_path / "scratch")
    assert "source/images/mine/linux-amd64.lock" in members
    assert planter.found_under(out, os.environ["KILN_CACHE_DIR"], *members.values()) == []


def test_the_search_finds_a_secret_inside_nested_archives():
    planter = Planter(0)
    _, content = wheel("a", "1.0", files={"a.gz": gzip.compress(planter.secret("a secret").encode() * 9)})
    assert "a secret is in top:unzipped:a.gz:unzipped" in planter.found_in("top", gzip.compress(content))
