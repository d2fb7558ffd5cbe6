import runpy

import pytest

from vllm_kiln._util.paths import IN_IMAGE_SCRIPTS

SCRIPT = runpy.run_path(str(IN_IMAGE_SCRIPTS / "install_system.py"))
MIRROR = "https://me:p\\1w@mirror.example/apt"


@pytest.mark.parametrize(
    ("system", "line", "expected"),
    [
        ("debian", "URIs: http://os.example/debian-security\n", f"URIs: {MIRROR}-security\n"),
        ("ubuntu", "deb http://os.example/ubuntu-ports/ jammy main\n", f"deb {MIRROR} jammy main\n"),
    ],
)
def test_mirror_replaces_only_the_distributions_own_sources(system, line, expected):
    other = "deb https://vendor.example/linux/ubuntu jammy main\n"
    assert SCRIPT["mirrored_apt_sources"]({"a": line + other}, MIRROR, {"ID": system}) == {
        "a": expected + other
    }


def test_base_without_sources_gets_the_mirror():
    sources = SCRIPT["mirrored_apt_sources"]({}, MIRROR, {"ID": "debian", "VERSION_CODENAME": "trixie"})
    assert list(sources.values()) == [f"deb {MIRROR} trixie main\n"]


def test_mirror_takes_the_place_of_a_mirror_list():
    text = "[os]\nmetalink=https://list.example/os\n#baseurl=http://os.example/9/$basearch\n"
    assert SCRIPT["mirrored_repositories"](text, MIRROR) == f"[os]\nbaseurl={MIRROR}/9/$basearch\n"
