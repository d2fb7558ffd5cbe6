import runpy

import pytest

from vllm_kiln._util.paths import IN_IMAGE_SCRIPTS

SCRIPT = runpy.run_path(str(IN_IMAGE_SCRIPTS / "install_system.py"))
MIRROR = "https://me:p\\1w@mirror.example/apt"


ARCHIVES = {name: f"{MIRROR}/{name}" for name in ("debian", "ubuntu", "ubuntu-ports")}


def apt_sources(sources, mirrors, system, machine="x86_64"):
    return SCRIPT["mirrored_apt_sources"](
        sources, mirrors, {"ID": system, "VERSION_CODENAME": "one"}, machine
    )


@pytest.mark.parametrize("archive", [*ARCHIVES, "debian-security"])
@pytest.mark.parametrize("line", ["URIs: {}\n", "deb {} one main\n"])
def test_mirror_replaces_only_the_distributions_own_sources(archive, line):
    line += "deb https://vendor.example/linux/ubuntu one main\n"
    sources = apt_sources(
        {"a": line.format(f"http://os.example/{archive}/")}, ARCHIVES, archive.split("-")[0]
    )
    assert sources == {"a": line.format(f"{MIRROR}/{archive}")}


@pytest.mark.parametrize(("archive", "other"), [("ubuntu", "debian"), ("ubuntu-ports", "ubuntu")])
def test_the_mirror_of_another_archive_is_not_used(archive, other):
    for sources in ({"a": f"deb http://os.example/{archive} one main\n"}, {}):
        assert apt_sources(sources, {other: MIRROR}, "ubuntu", "aarch64") == sources


@pytest.mark.parametrize(
    ("system", "machine", "expected"),
    [("debian", "aarch64", "debian one main"), ("ubuntu", "aarch64", "ubuntu-ports one main universe")],
)
def test_base_without_sources_gets_the_mirror(system, machine, expected):
    ((main, security),) = map(str.splitlines, apt_sources({}, ARCHIVES, system, machine).values())
    assert main == f"deb {MIRROR}/{expected}"
    assert " one-security main" in security


@pytest.mark.parametrize(
    ("system", "names", "hosts"),
    [
        ("openeuler", ["openeuler", "rocky", "dnf"], ["openeuler", "own"]),
        ("openeuler", ["openeuler", "epel"], ["openeuler", "epel"]),
        ("openeuler", ["rocky"], ["own", "own"]),
        ("openeuler", ["dnf"], ["dnf", "dnf"]),
        ("kylin", ["kylin"], ["kylin", "kylin"]),
    ],
)
def test_each_dnf_file_gets_its_own_mirror(system, names, hosts):
    files = dict.fromkeys(["openEuler.repo", "epel.repo"], "baseurl=http://own/os\n")
    mirrored = SCRIPT["mirrored_dnf_files"](files, {name: f"http://{name}" for name in names}, system)
    assert list(mirrored.values()) == [f"baseurl=http://{host}/os\n" for host in hosts]


def test_mirror_takes_the_place_of_a_mirror_list():
    text = "[os]\nmetalink=https://list.example/os\n#baseurl=http://os.example/9/$basearch\n"
    assert SCRIPT["mirrored_repositories"](text, MIRROR) == f"[os]\nbaseurl={MIRROR}/9/$basearch\n"


@pytest.mark.parametrize(
    ("mirror", "security"),
    [
        (
            "http://m.example/archive/debian/20260101T000000Z",
            "http://m.example/archive/debian-security/20260101T000000Z",
        ),
        ("http://m.example/debian/debian", "http://m.example/debian/debian-security"),
        ("http://m.example/debian-remote", "http://m.example/debian-remote-security"),
        ("http://debian/apt", "http://debian/apt-security"),
    ],
)
def test_the_security_mirror_follows_from_the_main_one(mirror, security):
    sources = {"a": "deb http://os.example/debian-security one-security main\n"}
    assert apt_sources(sources, {"debian": mirror}, "debian") == {"a": f"deb {security} one-security main\n"}


@pytest.mark.parametrize("leading", ["$contentdir", "pub/epel"])
def test_dnf_tries_a_mirror_without_the_origins_leading_folders_and_then_with_them(leading):
    text = f"[os]\n#baseurl=http://os.example/{leading}/$releasever/os/\n"
    addresses = f"{MIRROR}/$releasever/os/ {MIRROR}/{leading}/$releasever/os/"
    assert SCRIPT["mirrored_repositories"](text, MIRROR) == f"[os]\nbaseurl={addresses}\n"
