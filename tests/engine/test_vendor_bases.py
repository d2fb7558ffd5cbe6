import gzip
import json
import os
import shutil
from pathlib import Path

import pytest

from support.devices import DeviceFolder, docker, run_python
from support.engine import FIXTURE_OS, build
from support.mirror import PASSWORD, vllm_tree, wheel
from support.vendor_bases import (
    RPM_SPEC,
    SITE_PACKAGES,
    VENV,
    WITH_DNF,
    common_base,
    editable_vllm,
    installed,
    make_image,
    real_files,
    repository_files,
    saved_bytes,
)
from vllm_kiln import Kiln
from vllm_kiln._util.platforms import parse_platform

VENDOR = f"""
[base]
image = "vendor.invalid/card:1"
venv = "{VENV}"
env_scripts = ["/opt/vendor/set_env.sh"]
requires = {{ torch = "==2.8.0" }}
[vllm]
version = "0.11.0"
source = "base"
base_versions = ["0.11.1.dev0"]
patches = ["slow.patch"]
[python]
protected = ["torch", "vllm"]
"""
PATCH = "--- a/vllm/timeouts.py\n+++ b/vllm/timeouts.py\n@@ -1 +1 @@\n-READ = 2\n+READ = 60\n"
ON_PATH = f"ENV PATH={VENV}/bin:$PATH"
VARIABLES = {"VENDOR_HOME": "/opt/vendor", "ONLY_IN_BASHRC": 'a "b" $c', "VIRTUAL_ENV": VENV}
SETUP = "import os, setuptools\nsetuptools.setup(name={0!r}, version=os.environ['CARD_VERSION'], packages=[{0!r}])\n"


@pytest.fixture
def images(tmp_path):
    folder = DeviceFolder(tmp_path / "images")
    folder.add("vendor", VENDOR, {"slow.patch": PATCH})
    return folder


@pytest.fixture(scope="module")
def make_base(tmp_path_factory):
    common = common_base(FIXTURE_OS, tmp_path_factory.mktemp("common"))

    def make(name, files, more=""):
        dockerfile = f"FROM {common}\nCOPY root /\n{more}"
        return make_image(f"vllm-kiln/test:{name}", dockerfile, files, tmp_path_factory.mktemp(name))

    return make


@pytest.fixture(scope="module")
def base(make_base):
    vllm = editable_vllm("0.11.1.dev0+abc.cpu", {"vllm/timeouts.py": "READ = 2\n"})
    torch = installed("torch", "2.8.0+cpu", {"torch/__init__.py": "raise SystemExit('no card')\n"})
    return make_base("card", vllm | torch | installed("helper", "1.0"))


def built(images, device, base, *options, **run_options):
    _, image = build(images, device, "--base-image", base, "--no-smoke", *options, **run_options)
    assert image["evidence"] == "static", image["checks"]
    return image["image"]


def shell(image, script):
    return docker("run", "--rm", "--network=none", "--user=0", "--entrypoint=sh", image, "-c", script)


def digests(image, folders):
    listing = shell(image, f"find {folders} -type f ! -name '*.pyc' -exec sha256sum {{}} +")
    return {line[66:]: line[:64] for line in listing.splitlines()}


def test_base_is_adopted_offline_with_its_variables_and_protected_files(images, base, tmp_path):
    dead = dict.fromkeys(("http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY"), "http://127.0.0.1:9")
    cache = {"KILN_CACHE_DIR": str(tmp_path / "empty"), "no_proxy": "", "NO_PROXY": ""}
    image = built(images, "vendor", base, "--locked", env=dead | cache)
    folders = f"/workspace/vllm {SITE_PACKAGES}/torch"
    changed = digests(image, folders).items() ^ digests(base, folders).items()
    assert {path for path, _ in changed} == {"/workspace/vllm/vllm/timeouts.py"}
    assert run_python(image, "from vllm.timeouts import READ; print(READ)") == "60"
    assert json.loads(docker("inspect", "--format={{json .Config.Entrypoint}}", image))[0] == "python"
    container = docker("run", "--detach", "--network=none", "--entrypoint=sleep", image, "100")
    try:
        seen = (
            run_python(image, "import os; os.execvp('env', ['env'])"),
            docker("run", "--rm", "--network=none", "--entrypoint=env", image),
            docker("exec", container, "env"),
        )
    finally:
        docker("rm", "--force", container)
    for listing in seen:
        assert dict(line.split("=", 1) for line in listing.splitlines()).items() >= VARIABLES.items()


def test_a_cache_that_the_base_brought_is_only_noted(images, make_base):
    vllm = editable_vllm("0.11.1.dev0+abc.cpu", {"vllm/timeouts.py": "READ = 2\n"})
    torch = installed("torch", "2.8.0+cpu", {"torch/__init__.py": ""})
    untidy = make_base("untidy", vllm | torch | {"/var/cache/apt/archives/left.deb": "left"})
    _, image = build(images, "vendor", "--base-image", untidy, "--no-smoke")
    (hygiene,) = (check for check in image["checks"] if check["name"] == "hygiene")
    assert hygiene["status"] == "passed"
    assert "already so in the base: package caches are left in /var/cache/apt/archives" in hygiene["detail"]


def test_a_plan_on_a_given_base_can_be_published(images, base, repo):
    kiln = Kiln(images.path)
    evidence = kiln.build(kiln.plan("vendor", base_image=base), no_smoke=True)
    assert kiln.publish(evidence, repo).status == "candidate"


def test_saved_archive_is_a_base(images, base, tmp_path):
    archive = tmp_path / "from the vendor.tar.gz"
    docker("save", "--output", tmp_path / "base.tar", base)
    with open(tmp_path / "base.tar", "rb") as plain, gzip.open(archive, "wb", compresslevel=0) as packed:
        shutil.copyfileobj(plain, packed)
    before = set(docker("images", "--format={{.Tag}}", "vllm-kiln/loaded").split())
    record = json.loads(shell(built(images, "vendor", archive), "cat /opt/kiln/device.json"))
    assert record["spec"]["base"]["image"] == archive.name
    assert len(set(docker("images", "--format={{.Tag}}", "vllm-kiln/loaded").split()) - before) == 1


def test_base_that_does_not_fit_is_refused_with_both_versions(images, base):
    images.add(
        "newer",
        'extends = "vendor"\nbase.requires.torch = "==2.9.0"\nvllm = {version = "0.12.0", base_versions = []}',
    )
    output = " ".join(build(images, "newer", "--base-image", base, expect=4)[0].split())
    assert "vLLM 0.11.1.dev0+abc.cpu, but 0.12.0 is needed" in output
    assert "torch 2.8.0+cpu, but torch==2.9.0 is needed" in output


def test_base_of_another_architecture_is_refused(images, base):
    other = "amd64" if parse_platform(None).architecture == "arm64" else "arm64"
    output, _ = build(images, "vendor", "--base-image", base, "--platform", other, expect=4)
    assert f"is for {parse_platform(None)}, but the image is to be for linux/{other}" in " ".join(
        output.split()
    )


def test_missing_base_names_the_dockerfile_the_vendor_and_both_ways_on(images):
    output, _ = build(images, "mlu370", expect=3)
    assert Path(next(word for word in output.split() if word.endswith("/Dockerfile"))).is_file()
    assert all(words in output for words in ("Ask Cambricon's support", "--base-image", "--rehearse"))


@pytest.mark.parametrize(
    ("device", "version", "packages", "more"),
    [
        ("mlu590", "0.25.1", {"torch": "2.12.1+cpu", "torch-mlu": "1.34.1", "vllm-mlu": "0.25.1"}, ""),
        (
            "rocm",
            "0.36.0",
            {"torch": "2.14.0+rocm"},
            f"{ON_PATH}\nRUN ln -s /bin/true /usr/bin/g++",
        ),
        pytest.param(
            "gaudi", "0.30.0", {"torch": "2.13.0", "vllm-gaudi": "0.30.0"}, ON_PATH, marks=pytest.mark.large
        ),
    ],
    ids=["mlu590", "rocm", "gaudi"],
)
def test_built_in_device_builds_on_a_fixture_base(images, make_base, device, version, packages, more):
    targets = real_files(version, "v1/core/sched/scheduler.py")
    files = editable_vllm(version, targets) | {"/usr/include/python3.13/Python.h": ""}
    for name, release in packages.items():
        files |= installed(name, release)
    image = built(images, device, make_base(device, files, more))
    patched = shell(image, "cat /workspace/vllm/vllm/v1/core/sched/scheduler.py")
    assert patched != targets["vllm/v1/core/sched/scheduler.py"].strip()


def test_vllm_in_a_distribution_of_another_name_is_found_and_patched(images, make_base):
    sources = real_files("0.32.0", "v1/core/sched/scheduler.py", "utils/cpu_triton_utils.py")
    sources |= {
        "vllm/__init__.py": "raise SystemExit('no card')",
        "vllm/_version.py": "__version__ = '0.32.0'",
    }
    files = installed("vllm-musa", "0.1.32", sources) | installed("torch", "2.13.0.post1")
    image = built(images, "musa", make_base("musa", files, ON_PATH))
    patched = shell(image, f"cat {SITE_PACKAGES}/vllm/v1/core/sched/scheduler.py")
    assert patched != sources["vllm/v1/core/sched/scheduler.py"].strip()
    assert run_python(image, "import importlib.metadata as m; print(m.version('vllm'))") == "0.32.0"


@pytest.mark.parametrize("device", ["spyre", "xpu", "gaudi", "neuron", "metax", "hygon", "musa"])
def test_an_absent_base_is_named_with_where_to_get_it(images, device):
    output, _ = build(images, device, expect=3)
    base = images.load(device).spec.base
    assert base.image in output
    assert base.obtain in output
    assert "--rehearse" in output


def test_fork_and_its_plugin_install_on_a_cambricon_base(images, make_base):
    files = editable_vllm("0.6.4", {}) | installed("torch", "2.5.0+cpu") | installed("torch-mlu", "1.24.1")
    fork = (
        vllm_tree()
        | real_files("0.6.4.post1", "engine/arg_utils.py", "config.py")
        | {"vllm/engine/__init__.py": ""}
    )
    fork["setup.py"] = fork["setup.py"].replace("['vllm']", "['vllm', 'vllm.engine']")
    folder = images.add(
        "forked",
        """extends = "mlu370"
        steps = [{ source = "plugin", env = { CARD_VERSION = "0.6.4" } }]
        vllm.build_packages = ["setuptools"]""",
        {f"fork/{name}": text for name, text in fork.items()}
        | {"plugin/setup.py": SETUP.format("vllm_mlu"), "plugin/vllm_mlu/__init__.py": ""},
    )
    image = built(images, "forked", make_base("mlu370", files), "--vllm-source", folder / "fork")
    code = "import vllm, vllm_mlu, importlib.metadata as m; print(vllm.__file__, m.version('vllm_mlu'))"
    assert run_python(image, code) == f"{SITE_PACKAGES}/vllm/__init__.py 0.6.4"


@pytest.mark.large
def test_steps_and_system_packages_are_the_same_from_both_builders_and_leave_no_trace(
    images, base, mirror, tmp_path
):
    mirror.publish(wheel("kiln-fixture-card", "1.0", ["kiln-fixture-web", "torch==2.9.0"]))
    name, content = wheel("helper", "2.0")
    images.add(
        "stepping",
        f"""extends = "vendor"
        steps = [
          {{ package = "kiln-fixture-card" }},
          {{ package = "{name}", no_deps = true }},
          {{ script = "note.sh", env = {{ WORD = "it's $5" }} }},
        ]
        python.conflicts = ["kiln-fixture-card needs torch"]
        system = {{ packages = ["hello"], dnf = ["for-dnf-only"] }}""",
        {
            name: content,
            "note.sh": 'echo "$WORD $VENDOR_HOME $(id -u) $(python -Bc "import helper; print(helper.VERSION)")"'
            " >/etc/note",
        },
    )
    proxy = {"https_proxy": os.environ.get("https_proxy") or f"http://me:{PASSWORD}@127.0.0.1:9"}
    settings = mirror.ca.with_name("on-the-host.toml")
    settings.write_text('build_network = "host"\n' + mirror.ca.with_name("kiln.toml").read_text())
    contents = []
    # The first build fetches the wheels. The second has a proxy for https, which apt's sources do not use.
    for options, env in ((["--engine=classic"], {}), (["--engine=buildkit", "--no-cache"], proxy)):
        image = built(images, "stepping", base, *options, env={**env, "KILN_CONFIG": str(settings)})
        assert shell(image, "hello; cat /etc/note; echo $WORD") == "Hello, world!\nit's $5 /opt/vendor 0 2.0"
        assert shell(image, "find /var/lib/apt/lists /var/cache/apt /tmp /inputs -type f || true") == ""
        assert_no_trace(image, mirror, tmp_path)
        contents.append(digests(image, f"{VENV} /opt /usr/bin /usr/share/doc /var"))
    assert contents[0].items() ^ contents[1].items() == set()


def assert_no_trace(image, mirror, folder):
    everything = saved_bytes(image, folder)
    for trace in (PASSWORD, mirror.host, mirror.ca.read_text().splitlines()[3]):
        assert trace.encode() not in everything


@pytest.mark.large
def test_dnf_uses_a_private_mirror_on_the_hosts_network_and_keeps_nothing_of_it(
    images, base, mirror, tmp_path
):
    repository = "[os]\nname=os\ngpgcheck=0\nbaseurl=http://127.0.0.1:9/os/\n"
    files = {"/greeting.spec": RPM_SPEC, "/etc/yum.repos.d/os.repo": repository}
    base = make_image("vllm-kiln/test:dnf", f"FROM {base}\nCOPY root /{WITH_DNF}", files, tmp_path / "dnf")
    mirror.files.update(repository_files(base))
    images.add("rpm", 'extends = "vendor"\nsystem = { dnf = ["greeting"], apt = ["for-apt-only"] }')
    output, _ = build(images, "rpm", "--base-image", base, "--no-smoke", expect=3)
    assert "now tries the host's" not in " ".join(output.split())
    assert "build_network" in output
    assert "mirrors.dnf" in output
    (tmp_path / "kiln.toml").write_text(
        f'ca_bundle = "{mirror.ca}"\nbuild_network = "host"\nmirrors.dnf = "{mirror.channel}"\n'
    )
    env = {"KILN_CONFIG": str(tmp_path / "kiln.toml"), "HTTP_PROXY": f"http://me:{PASSWORD}@127.0.0.1:9"}
    image = built(images, "rpm", base, "--engine=buildkit", env=env)
    assert (
        shell(image, "rpm -qf /usr/share/greeting; find /var/cache/dnf -type f || true")
        == "greeting-1-1.noarch"
    )
    assert_no_trace(image, mirror, tmp_path)


def test_a_hotfix_on_a_vendors_base_needs_only_the_release(images, base):
    _, release = build(images, "vendor", "--base-image", base, "--no-smoke")
    file, content = wheel("team-parser", "1.0", ["torch"])
    images.add(
        "vendor", f'{VENDOR}packages = ["./{file}"]', {"slow.patch": PATCH.replace("60", "90"), file: content}
    )
    output, fixed = build(images, "vendor", "--from", release["image"], "--no-smoke")
    assert "The hotfix installs team-parser 1.0." in output
    assert run_python(fixed["id"], "import team_parser, vllm.timeouts as t; print(t.READ)") == "90"


def test_a_base_tag_that_moves_in_its_registry_changes_nothing(images, base, make_base, repo):
    def push(image):
        docker("tag", image, f"{repo}:1")
        docker("push", f"{repo}:1")

    push(base)
    images.add("vendor", VENDOR.replace("vendor.invalid/card:1", f"{repo}:1"))
    _, first = build(images, "vendor", "--no-smoke")
    push(make_base("moved", {"/moved": "to something with no vLLM"}))
    _, second = build(images, "vendor", "--no-smoke", env={"KILN_PULL": "missing"})
    assert second["evidence"] == "static"
    assert second["base_digest"] == first["base_digest"]
    assert first["base_digest"] in next(images.path.glob("vendor/*.base.json")).read_text()
