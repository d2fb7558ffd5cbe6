"""No secret reaches an image, or what is exported and published with it."""

import os

from support.devices import DeviceFolder, docker, run_kiln
from support.engine import FIXTURE_DEVICE, build
from support.fake_hub import SERVABLE
from support.mirror import PASSWORD, wheel
from support.planted_secrets import Planter
from support.registry import Registry
from vllm_kiln._util.cache import find_cache
from vllm_kiln.planning.context import write_folder

LOCK = "linux-amd64.lock"
DEVICE = """
    extends = "fixture"
    # env.HF_TOKEN = "{commented}"
    python.requirements = ["requirements.txt"]
    files."/opt/team/chat.jinja" = "chat.jinja"
"""


def test_no_image_archive_report_log_or_release_holds_a_secret(first_build, fixture_images, mirror, tmp_path):
    planter = Planter(1)
    planter.places[PASSWORD] = "the mirror's login, in kiln.toml and the requirements"
    variables = planter.environment()
    name, content = wheel("kiln-fixture-private", "1.0")
    mirror.publish((name, content))
    requirements = f"https://{mirror.login}@{mirror.host}/files/{name}\n"
    images = DeviceFolder(tmp_path / "images")
    images.add("fixture", FIXTURE_DEVICE, {LOCK: (fixture_images.path / "fixture" / LOCK).read_text()})
    folder = images.add(
        "planted",
        DEVICE.format(commented=planter.secret("a comment")),
        {"requirements.txt": requirements, "chat.jinja": "{{ messages }}", **planter.stray_files()},
    )
    write_folder(SERVABLE, tmp_path / "model")
    out = tmp_path / "out"
    out.mkdir()
    variables["GITHUB_STEP_SUMMARY"] = str(out / "summary.md")
    device = ("--images", images, "--device=planted")
    model = ("--model", tmp_path / "model")
    accept = "--accept-evidence=static"

    printed, image = build(images, "planted", "--no-smoke", env=variables)
    printed += run_kiln("export", *device, accept, "--out", out / "image.tar", env=variables)
    printed += run_kiln("export", "--inputs", *device, *model, "--out", out / "inputs.tar", env=variables)
    (out / "registry").mkdir()
    with Registry(out / "registry") as registry:
        printed += run_kiln("publish", *device, accept, "--repo", registry.new_repository(), env=variables)
    # The stub cannot serve, so its report has the flags and the end of the log.
    smoke = (
        "smoke",
        "--image",
        image["id"],
        *device,
        *model,
        "--report",
        out / "smoke.json",
        "--",
        *planter.flags(),
    )
    printed += run_kiln(*smoke, env=variables, expect=5)
    assert "****" in (out / "smoke.json").read_text()
    (out / "printed.txt").write_text(printed + docker("history", "--no-trunc", image["id"]))

    written = (folder / LOCK, images.path / "report.json", os.environ["XDG_STATE_HOME"])
    assert planter.found_under(out, *written, find_cache(os.environ).folder("logs", "planted")) == []

    # With a cache of its own, the build has only what the archive holds.
    docker("rmi", *docker("images", "--format={{.Repository}}:{{.Tag}}", "vllm-kiln/planted").split())
    elsewhere = {"KILN_CACHE_DIR": str(tmp_path / "cache"), "KILN_STATE_HOME": str(tmp_path / "state")}
    run_kiln("--offline", out / "inputs.tar", "--no-smoke", env=elsewhere)
