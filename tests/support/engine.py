"""Small real images: Debian and conda's Python, with a stub in vLLM's place."""

import json
import os
import re
import shutil
import subprocess
import time
from contextlib import contextmanager

from support.devices import CHECKOUT, docker, run_kiln
from support.mirror import PASSWORD, Mirror, vllm_release, wheel
from support.site import this_site
from vllm_kiln._util.files import value_sha256
from vllm_kiln._util.platforms import parse_platform
from vllm_kiln.devices.schema import Base
from vllm_kiln.engine.builders import choose_builder
from vllm_kiln.engine.connecting import connect
from vllm_kiln.engine.os_image import ensure_os_image

# Another checkout may be testing on the same engine.
_OWNER = value_sha256(str(CHECKOUT))[:8]
_LABEL = f"io.vllm-kiln.tested-by={_OWNER}"
FIXTURE_OS = f"vllm-kiln/fixture-os:{_OWNER}"
FIXTURE_DEVICE = f"""
    base.os_image = "{FIXTURE_OS}"
    base.conda = ["python 3.12.*", "packaging", "setuptools", "tini"]
    vllm = {{ version = "0.32.0", local_version = "stub" }}
    python.protected = ["setuptools"]
"""
FILE_TREE = """
import hashlib, os, stat
print(*sorted(os.listdir("/")), open("/etc/passwd").read())
for root in ("/opt", "/home"):
    for folder, folders, files in os.walk(root):
        for path in (os.path.join(folder, name) for name in folders + files):
            status = os.lstat(path)
            regular = stat.S_ISREG(status.st_mode)
            content = hashlib.sha256(open(path, "rb").read()).hexdigest() if regular else ""
            print(path, oct(status.st_mode), status.st_uid, content)
"""
READ_PATCH = """--- a/vllm/timeouts.py
+++ b/vllm/timeouts.py
@@ -1,3 +1,3 @@
 CONNECT = 1
-READ = 2
+READ = {}
 WRITE = 3
"""


def never_built_patch():
    """A patch that no layer has yet, and the value that it sets. The layer store outlasts a run of the tests."""
    value = str(time.time_ns())
    return READ_PATCH.format(value), value


def kiln_images():
    listed = docker("images", f"--filter=label={_LABEL}", "--format={{.Repository}}:{{.Tag}}")
    return [name for name in listed.split() if "<none>" not in name]


@contextmanager
def removing_own_images():
    """Make FIXTURE_OS. All that is built on it inherits its label, and is removed by that at the end."""
    debian = ensure_os_image(connect(this_site()), Base().os_image, parse_platform(None))
    dockerfile = f"FROM {debian.reference}\nLABEL {_LABEL}\n"
    subprocess.run(["docker", "build", "-q", "--tag", FIXTURE_OS, "-"], input=dockerfile.encode(), check=True)
    try:
        yield
    finally:
        if not os.environ.get("KEEP_FIXTURES"):
            docker("rmi", *kiln_images(), check=False)
            docker("image", "prune", "--force", f"--filter=label={_LABEL}", check=False)


@contextmanager
def stub_site(folder):
    """A private index beside the user's own, which supplies uv and conda's Python; and the variables that name it."""
    mirror = Mirror(folder)
    mirror.publish(wheel("kiln-fixture-web", "1.0"))
    mirror.publish(vllm_release("0.32.0", ["kiln-fixture-web"]))
    (folder / "kiln.toml").write_text(f'ca_bundle = "ca.pem"\nmirrors.extra_python = ["{mirror.index}"]\n')
    try:
        yield (
            mirror,
            {"KILN_CONFIG": str(folder / "kiln.toml"), "ftp_proxy": f"http://me:{PASSWORD}@127.0.0.1:9"},
        )
    finally:
        mirror.close()


def build(images, device, *options, expect=0, **run_options):
    """Return what the tool printed, and the image's entry in the report."""
    report = images.path / "report.json"
    report.unlink(missing_ok=True)
    words = ("--images", images, "--device", device, "--report", report, *options)
    output = run_kiln(*words, expect=expect, **run_options)
    return output, json.loads(report.read_text())["images"][0] if report.exists() else None


def with_script(images, name, script):
    images.add(name, 'extends = "fixture"\nsteps = [{ script = "step.sh" }]', {"step.sh": script})


def built_layers(output):
    return re.findall(r"^ok +Build (?:the )?(\S+)", output, re.MULTILINE)


def build_rendered(context, tag, form, os_image=None):
    """Plain `docker build`, with this machine's mirrors where the Dockerfile says to put them."""
    site, downloader = this_site(), context / "downloader"
    settings = site.settings
    mirrors = {
        "python": settings.python_index,
        "conda": settings.conda_channel,
        "extra_python": settings.extra_python_indexes,
    }
    lines = [f"mirrors.{key} = {json.dumps(value)}" for key, value in mirrors.items() if value]
    if site.ca_file:
        shutil.copy(site.ca_file, downloader / "ca.pem")
        lines.append('ca_bundle = "ca.pem"')
    (downloader / "kiln.toml").write_text("\n".join(lines))
    engine = connect(site)
    command = (
        choose_builder(engine, form).command if form == "buildkit" else ("docker", "build", "--force-rm")
    )
    os_image = os_image or context.joinpath("Dockerfile").read_text().partition("ARG OS_IMAGE=")[2].split()[0]
    os_image = ensure_os_image(engine, os_image, parse_platform(None)).reference
    options = ["--network=host", f"--build-arg=OS_IMAGE={os_image}", f"--tag={tag}"]
    exit_code, output = site.run(
        [*command, *options, str(context)], DOCKER_BUILDKIT=str(int(form == "buildkit"))
    )
    assert exit_code == 0, output[-4000:]
