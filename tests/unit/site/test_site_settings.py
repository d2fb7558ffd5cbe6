import os
import ssl
from pathlib import Path

import pytest
import trustme

from support.site import this_site
from vllm_kiln.errors import UsageError
from vllm_kiln.site.settings import Settings, load_settings

MIRROR = "https://mirror.example/conda"
# Each is a source of settings, with {} for an address.
SOURCES = {
    "kiln.toml": "mirrors.apt = '{}'",
    "uv.toml": "[[index]]\nurl = '{}'",
    ".pip/pip.conf": "[global]\nproxy = {}",
    ".condarc": "channel_alias: '{}'",
    "PIP_EXTRA_INDEX_URL": "{}",
    "UV_DEFAULT_INDEX": "ours={}",
    "https_proxy": "{}",
    "HF_ENDPOINT": "{}",
}


def site_with(source, text):
    del os.environ["PIP_CONFIG_FILE"]
    if "." in source:
        (Path.home() / source).parent.mkdir(exist_ok=True)
        (Path.home() / source).write_text(text)
    else:
        os.environ[source] = text
    return load_settings(os.environ, Path.home())


def refusal(source, text):
    with pytest.raises(UsageError) as caught:
        site_with(source, text)
    assert source in caught.value.problem
    return str(caught.value)


@pytest.mark.parametrize(
    "text",
    [
        f"channel_alias: {MIRROR}/  # ours",
        f'"channel_alias": "{MIRROR}"',
        f"\ufeffchannel_alias:\r\n  {MIRROR}\r\n",
        f"{{channels: [conda-forge], custom_channels: {{'conda-forge': '{MIRROR}'}}}}",
        f"channel_alias: https://other.example\ncustom_channels:\n  conda-forge: {MIRROR}",
        f"channels:\n- https://other.example/main\n- {MIRROR}/conda-forge/linux-64/\n- defaults",
        f"channels: [{MIRROR}/conda-forge]\nchannel_alias: https://other.example",
        f"channels: [conda-forge]\nmirrored_channels: {{conda-forge: [{MIRROR}/conda-forge, https://b.example]}}",
        f"custom_channels:\ncustom_multichannels:\n  conda-forge:\n  - {MIRROR}/conda-forge",
        "channel_alias: https://${MIRROR_HOST}/conda",
    ],
)
def test_the_mirror_in_a_condarc_is_used(text):
    os.environ["MIRROR_HOST"] = "mirror.example"
    assert site_with(".condarc", text).conda_channel == f"{MIRROR}/conda-forge"


@pytest.mark.parametrize("text", ["", "# nothing", "channels: [conda-forge, https://other.example/main]"])
def test_a_condarc_with_no_mirror_changes_nothing(text):
    assert site_with(".condarc", text).conda_channel == ""


@pytest.mark.parametrize(
    ("source", "text", "message"),
    [
        ("uv.toml", "[[index]]\nname = 'ours'", "each needs a url"),
        ("uv.toml", "[index]\nurl = 'https://a.example'", "each needs a url"),
        ("uv.toml", "index = ['https://a.example']", "each needs a url"),
        ("uv.toml", "pip = 1", "must be a table"),
        ("uv.toml", "index-url = ['https://a.example']", "index-url: must be quoted text"),
        ("uv.toml", "[pip]\nfind-links = [1]", "find-links: must be a list"),
        (".pip/pip.conf", "index-url = https://me:Zq7xW@a.example", "at line 1"),
        (".pip/pip.conf", "[global]\nZq7xW" + " " * 100_000 + "x", "at line 2"),
        (".condarc", "channels:\n\t- https://me:Zq7xW@a.example", "at line 2"),
        (".condarc", "- conda-forge", "keys and their values"),
        (".condarc", "custom_channels: [a]", "custom_channels: must map"),
        (".condarc", "channels: [{a: b}]", "channels: must be a URL"),
        (".condarc", "- " * 1000, "not valid YAML"),
        ("uv.toml", "index-strategy = 'best'", "one of first-index"),
        ("UV_INDEX_STRATEGY", "best", "one of first-index"),
        ("kiln.toml", "mirrors.system = 'https://a.example'", "must be a table"),
        ("kiln.toml", "mirrors.python_packages.zope.interface = 'https://a.example'", "both sides quoted"),
        ("kiln.toml", "mirrors.python_packages.torch = 'pytorch'", "must start with https://"),
        ("kiln.toml", "proxy = http://me:Zq7xW#1@a.example", "Quote the value"),
        ("kiln.toml", "registries.'quay.example' = 'me:Zq7xW@a.example'", "docker login"),
        ("kiln.toml", "".join(f"key{n} = 1\n" for n in range(10_000)), "and 9980 more."),
    ],
    ids=lambda value: value[:24],
)
def test_a_misshapen_file_is_named_and_not_quoted(source, text, message):
    said = refusal(source, text)
    assert message in said
    assert "Zq7xW" not in said


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize(
    "password", ["Zq7/xW", "Zq7#xW", "Zq7?xW", "Zq7@x/xW", "4711/xW", "/Zq7xW", "[Zq7]xW"]
)
def test_a_password_that_breaks_its_address_is_explained_and_not_shown(source, password):
    said = refusal(source, SOURCES[source].format(f"https://me:{password}@mirror.example/simple"))
    assert "/ is %2F" in said
    assert not any(part in said for part in ("Zq7", "xW", "4711"))


@pytest.mark.parametrize(
    "address",
    [
        "https://me:Zq7%2FxW@mirror.example/simple",
        "https://me@corp.example:Zq7@xW@mirror:8443/simple",
        "https://me:Zq7xW@feeds.example/org/feed@Local/simple",
        "http://mirror:8081/feed@Local/simple",
        "http://[::1]:8081/simple",
    ],
)
def test_a_sound_address_is_taken(address):
    assert site_with("PIP_INDEX_URL", address).python_index == address


@pytest.mark.parametrize(
    ("address", "is_direct"),
    [("https://a.example/x", False), ("https://me:x@b.lab.test:8/x", True), ("http://10.1.2.3:5000", True)],
)
def test_the_sites_proxy_is_used_except_for_its_own_hosts(address, is_direct):
    Path(os.environ["KILN_CONFIG"]).write_text(
        'proxy = "http://127.0.0.1:9"\nno_proxy = ".lab.test, 10.0.0.0/8"'
    )
    assert this_site().proxies_for(address).get("https") == (None if is_direct else "http://127.0.0.1:9")
    assert "https_proxy" not in os.environ


def test_kiln_toml_is_over_variables_which_are_over_files(tmp_path):
    (tmp_path / "uv.toml").write_text('[[index]]\nurl = "https://file.example"\ndefault = true\n')
    assert load_settings(os.environ, tmp_path).python_index == "https://file.example"
    os.environ["PIP_INDEX_URL"] = "https://variable.example"
    assert load_settings(os.environ, tmp_path).python_index == "https://variable.example"
    Path(os.environ["KILN_CONFIG"]).write_text('mirrors.python = "https://site.example"')
    assert load_settings(os.environ, tmp_path).python_index == "https://site.example"


def test_uvs_indexes_add_to_each_other_and_to_pips(tmp_path):
    (tmp_path / "uv.toml").write_text(
        """extra-index-url = ["https://e.example"]
        index = [
          { name = "team", url = "https://replaced.example" },
          { url = "https://d.example" },
          { url = "https://explicit.example", explicit = true },
        ]"""
    )
    os.environ.update(
        UV_INDEX="team=https://a.example https://b.example",
        UV_EXTRA_INDEX_URL="https://c.example",
        PIP_EXTRA_INDEX_URL="https://f.example https://a.example",
    )
    expected = tuple(f"https://{letter}.example" for letter in "abcdef")
    assert load_settings(os.environ, tmp_path).extra_python_indexes == expected
    Path(os.environ["KILN_CONFIG"]).write_text("mirrors.extra_python = []")
    assert load_settings(os.environ, tmp_path).extra_python_indexes == ()


def test_a_named_indexs_login_goes_wherever_its_address_is_used(tmp_path):
    (tmp_path / "uv.toml").write_text(
        'index = [{ name = "our.team", url = "https://a.example/x/", explicit = true }]'
    )
    os.environ.update(UV_INDEX_OUR_TEAM_USERNAME="me@corp", UV_INDEX_OUR_TEAM_PASSWORD="p/w #1")
    os.environ.update(UV_DEFAULT_INDEX="main=https://old:login@b.example", UV_INDEX_MAIN_USERNAME="token")
    Path(os.environ["KILN_CONFIG"]).write_text('mirrors.python_packages."Our_*" = "https://a.example/x"')
    settings = load_settings(os.environ, tmp_path)
    assert settings.package_indexes == {"our-*": "https://me%40corp:p%2Fw%20%231@a.example/x"}
    assert settings.python_index == "https://token:@b.example"


@pytest.mark.parametrize(
    ("folder", "system"),
    [("debian/", "debian"), ("apt-proxy", "debian"), ("ubuntu/", "ubuntu"), ("ubuntu-ports", "ubuntu-ports")],
)
def test_the_one_apt_mirror_serves_one_distribution(folder, system):
    address = f"https://mirror.example/{folder}"
    settings = site_with("kiln.toml", f"mirrors.apt = '{address}'\nmirrors.system.openEuler = '{MIRROR}'")
    assert settings.system_mirrors == {system: address, "openeuler": MIRROR}
    assert settings.apt_mirror == (address if system == "debian" else "")


def test_xet_is_off_only_with_a_model_mirror(monkeypatch):
    for name in ("HF_ENDPOINT", "HF_HUB_DISABLE_XET"):
        monkeypatch.delenv(name, raising=False)
    assert "HF_HUB_DISABLE_XET" not in this_site().environment
    Path(os.environ["KILN_CONFIG"]).write_text(f"mirrors.huggingface = '{MIRROR}'")
    assert this_site().environment["HF_HUB_DISABLE_XET"] == "1"


def test_registry_rewrites_match_whole_segments():
    site = Settings(registries={"docker.io": "hub.example", "quay.example/team": "mirror.example/t/"})
    assert site.pull_reference("debian:trixie") == "hub.example/library/debian:trixie"
    assert site.pull_reference("quay.example/team/x:1") == "mirror.example/t/x:1"
    assert site.pull_reference("quay.example/teams/x:1") == "quay.example/teams/x:1"


def test_a_private_ca_adds_to_the_public_ones(tmp_path, monkeypatch):
    private, public = (trustme.CA().cert_pem.bytes().decode() for _ in range(2))
    (tmp_path / "private.pem").write_text(private)
    (tmp_path / "public.pem").write_text(public + private)
    paths = ssl.get_default_verify_paths()._replace(openssl_cafile=str(tmp_path / "public.pem"))
    monkeypatch.setattr(ssl, "get_default_verify_paths", lambda: paths)
    Path(os.environ["KILN_CONFIG"]).write_text(f'ca_bundle = "{tmp_path}/private.pem"')
    assert Path(this_site().ca_file).read_text() == private + public


def test_a_quoted_format_is_told_to_write_the_number():
    message = refusal("kiln.toml", 'format = "1"')
    assert "Write format = 1, with no quotes" in message
    assert "upgrade" not in message


def test_a_later_format_is_told_to_upgrade():
    assert "upgrade vllm-kiln" in refusal("kiln.toml", "format = 2")
