"""`[env]` expands as a Dockerfile's ENV does."""

import random
import subprocess
from contextlib import suppress

import pytest

from vllm_kiln import Kiln, UsageError
from vllm_kiln.devices import variables
from vllm_kiln.oci.images import Configuration
from vllm_kiln.proving.auditing import check_settings


def variables_of(images, below):
    plan = Kiln(images).plan("mine", platform="amd64")
    configuration = plan.last_settings.applied_to(Configuration().but(variables=below))
    return dict(entry.partition("=")[::2] for entry in configuration.variables)


@pytest.mark.parametrize(
    ("typed", "expected"),
    [
        ("${FIRST}/hub", "/volume/hub"),
        ("$FIRST/hub", "/volume/hub"),
        ("/x:${LD_LIBRARY_PATH}", "/x:/usr/local/nvidia/lib64"),
        ("${HOME}/.cache", "/home/kiln/.cache"),
        ("${BASES}", "of the base"),
        ("a${UNSET}b", "ab"),
        ("${UNSET:-$FIRST}", "/volume"),
        ("/x${UNSET:+:$UNSET}", "/x"),
        ("/x${BASES:+:$BASES}", "/x:of the base"),
        ("$${FIRST} \\$FIRST", "${FIRST} $FIRST"),
        ("$5, $(POD_IP), ^a\\d+$", "$5, $(POD_IP), ^a\\d+$"),
        ("${LATER}", ""),
    ],
)
def test_a_value_builds_on_what_is_set_before_it(images, typed, expected):
    images.add("mine", f"extends = 'cuda'\n[env]\nFIRST = '/volume'\nMINE = '{typed}'\nLATER = 'too late'")
    assert variables_of(images, ["BASES=of the base"])["MINE"] == expected


def test_path_grows_through_every_file(images):
    images.add("parent", 'extends = "cpu"\nenv.PATH = "/a:${PATH}"')
    images.add("mine", 'extends = "parent"\nenv.PATH = "$PATH:/b"')
    assert variables_of(images, ["PATH=/bin"])["PATH"] == "/a:/bin:/b"


def test_a_variable_of_the_host_never_reaches_the_image(images, monkeypatch):
    monkeypatch.setenv("ON_THE_HOST", "private")
    images.add("mine", 'extends = "cpu"\nenv.MINE = "a${ON_THE_HOST}"')
    assert variables_of(images, [])["MINE"] == "a"


@pytest.mark.parametrize(
    ("value", "is_told"), [("pa$word", True), ("/x:${MINE}", False), ("$PATH$LANG", False)]
)
def test_a_reference_to_nothing_is_pointed_out(images, value, is_told):
    images.add("mine", f'extends = "cpu"\nenv.MINE = "{value}"')
    events = []
    Kiln(images, progress=events.append).plan("mine")
    assert any("write $$" in event.text for event in events) == is_told


@pytest.mark.parametrize(
    ("lines", "said"),
    [
        ('PATH = "/only"', "must keep the image's own folders"),
        ('A = "${B%.*}"', "not supported"),
        ('A = "${B:-never closed"', "with no }"),
        ("A = '${B:-\"}'", "cannot have a brace"),
        (f'A = "{"${B:-" * 20}"', "nested"),
        ("\n".join(['A0 = "text"', *(f'A{n + 1} = "$A{n}$A{n}"' for n in range(60))]), "env.A15: is longer"),
    ],
)
def test_a_value_that_cannot_be_expanded_is_refused(images, lines, said):
    images.add("mine", f'extends = "cpu"\n[env]\n{lines}')
    with pytest.raises(UsageError, match=said):
        images.load("mine")


@pytest.mark.parametrize("seed", range(20))
def test_merged_values_equal_a_shells_assignments_in_turn(seed):
    chance = random.Random(seed)
    below = {"A": "base a", "B": ""}
    in_a_shell = {"$$": "\\$", "\\d": "\\\\d", "`": "\\`", '"': '\\"'}
    pieces = ["${A}", "${B}", "${C}", "${D}", "${C:-x}", "${D:+y$B}", "/", " ", "{", "n", *in_a_shell]
    merged = {}
    in_turn = ""
    for name in chance.choices("ABCD", k=8):
        chosen = chance.choices(pieces, k=3)
        with suppress(ValueError):  # A few values are refused.
            merged = variables.merged(merged, {name: "".join(chosen)})
            text = "".join(in_a_shell.get(piece, piece) for piece in chosen)
            in_turn += f'{name}="{text}"; '

    def printed(before, words):
        command = ["/bin/sh", "-c", f"{before} printf '%s\\n' {' '.join(words)}"]
        return subprocess.check_output(command, env=below, text=True).splitlines()

    expected = printed(in_turn, [f'"${name}"' for name in merged])
    assert [variables.expanded(value, below) for value in merged.values()] == expected
    assert printed("", [variables.quoted(value, '"$\\`') for value in merged.values()]) == expected


@pytest.mark.parametrize(("found", "status"), [("/x:/usr/lib", "passed"), ("/usr/lib", "failed")])
def test_the_audit_holds_an_image_to_the_text_around_a_reference(found, status):
    spec = {"serve": {"user": "1"}, "env": {"LIBS": "/x:${LIBS}"}}
    config = {
        "User": "1",
        "Env": ["HOME=/home/kiln", f"LIBS={found}"],
        "Entrypoint": ["python", "-m", "vllm_kiln_plugin.entrypoint"],
    }
    assert check_settings(spec, config).status == status
