import os
import subprocess
import sys
from pathlib import Path

import pytest

from support.devices import CHECKOUT
from vllm_kiln.errors import UsageError
from vllm_kiln.site.settings import load_settings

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
        (".condarc", "channels: [{a: b}]", "channels: must be an address"),
        (".condarc", "- " * 1000, "not valid YAML"),
        ("kiln.toml", "proxy = http://me:Zq7xW#1@a.example", "Quote the value"),
        ("kiln.toml", "registries.'quay.io' = 'me:Zq7xW@a.example'", "docker login"),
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


def test_the_bootstrap_reads_the_settings_with_no_library(tmp_path):
    (Path.home() / ".condarc").write_text(f"channel_alias: {MIRROR}")
    (tmp_path / "uv.toml").write_text("[[index]]")
    code = "import sys; sys.modules['yaml'] = None; from vllm_kiln.bootstrap import run; run()"
    environment = {**os.environ, "PYTHONPATH": str(CHECKOUT)}
    done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, env=environment, capture_output=True)
    assert (done.returncode, b"each needs a url" in done.stderr) == (os.EX_CONFIG, True)
