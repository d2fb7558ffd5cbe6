import re

import pytest

from vllm_kiln._util import masking as redaction
from vllm_kiln._util.masking import redact, redact_arguments

PASSWORDS = [
    "hunter2",
    "pa/ss",
    "/pass",
    "pa#ss",
    "pa?ss",
    "p@ss",
    "pa:ss",
    "p@s/s:w#o?rd",
    "1234/rest",
    "a/b==",
]
PLACES = [
    "https://{}@mirror.example/simple",
    "http://{}@127.0.0.1:8080/simple",
    "https://{}@mirror/simple",
    "git+https://{}@git.example/repo@v1",
    "{}@registry.example/repo:tag",
    "{}@localhost:5000/repo:tag@sha256:0a1b",
    "'{}@registry/repo'",
    "--image={}@[::1]:5000/repo",
]


@pytest.fixture(autouse=True)
def nothing_remembered(monkeypatch):
    monkeypatch.setattr(redaction, "_secrets", set())
    monkeypatch.setattr(redaction, "_public", set())


@pytest.mark.parametrize("place", PLACES)
def test_a_password_is_masked_whole(place):
    for password in PASSWORDS:
        assert redact(f"see {place.format(f'me:{password}')} now") == f"see {place.format('****')} now"


@pytest.mark.parametrize(
    "text",
    [
        "repo:tag@sha256:0a1b",
        "localhost:5000/team/repo:tag@sha256:0a1b",
        "docker://repo:tag@sha256:0a1b",
        "http://127.0.0.1:5000/v2/repo@sha256:0a1b",
        "org/model@revision",
        "modelscope://org/model@v1.0",
        "git+https://host/repo@v1",
        "git+https://git.example:8443/repo@release/1.2",
        "https://gitlab:8443/repo@v1.2.3",
        "git@git.example:team/repo@v1",
        "Author: <me@corp.example>, mailto:me@corp.example",
        '{"index":"https://host:80/x","by":"me@corp.example"}',
    ],
)
def test_ordinary_text_is_left_alone(text):
    assert redact_arguments([text]) == [text]
    assert redact(text) == text


def test_each_address_of_a_list_is_masked():
    assert (
        redact("https://a:b/c@one.example/x,https://d:e@two/y")
        == "https://****@one.example/x,https://****@two/y"
    )


def test_a_password_on_the_command_line_is_remembered():
    redact_arguments(["publish", "--to", "me:sesame/open@registry.example/team"])
    assert (
        redact("sesame/open is bad, and so is the port 'sesame'") == "**** is bad, and so is the port '****'"
    )


@pytest.mark.parametrize(
    "words",
    [
        ["--api-k", "KEY"],
        ["--api_ke=KEY"],
        ["--hf-tok", "KEY"],
        ["--api-key", "KEY", "KEY"],
        ["--api-key KEY"],
        ["--api-key", "-KEY"],
        ["--model-loader-extra-config.password", "KEY"],
    ],
)
def test_a_key_is_masked_however_its_flag_is_spelled(words):
    masked = [re.sub("-?KEY", "****", word) for word in words]
    assert redact_arguments([*words, "--api-server-count", "2"]) == [*masked, "--api-server-count", "2"]


@pytest.mark.parametrize("unit", ["a", "a:", "@", "a:@", "://", "://a:", "a.", ":1/@a", "@[", "@a.", " "])
def test_a_very_long_line_is_no_obstacle(unit):
    """A pattern that is not linear would take many minutes here."""
    line = f"u:@{unit * 100_000}@"
    assert redact(f"{line} https://me:pa/ss@host/").endswith(" https://****@host/")


def test_secrets_are_masked():
    assert redact("see https://me:p@ss@host/simple") == "see https://****@host/simple"
    assert redact_arguments(["--api-key", "first-key", "--max-tokens", "5"]) == [
        "--api-key",
        "****",
        "--max-tokens",
        "5",
    ]
    assert redact("the key first-key was refused") == "the key **** was refused"


@pytest.mark.parametrize(
    "text",
    [
        "machine host.example login me password made-up",
        "//host.example/:_authToken=made-up\nother=1",
        '{"client_secret": "made-up"}',
        "index-url = https://me:made-up@host.example/simple",
        "made-up\n",
    ],
)
def test_the_secrets_of_a_file_in_any_format_are_remembered(text):
    redaction.remember_secret_file(text)
    assert redact("made-up was refused by host.example") == "**** was refused by host.example"
