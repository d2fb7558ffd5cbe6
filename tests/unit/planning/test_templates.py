"""Users' templates and scripts, as people write and save them."""

import pytest

from support.site import this_site
from vllm_kiln import UsageError
from vllm_kiln._util.platforms import parse_platform
from vllm_kiln.planning.input_hash import current_input_hash
from vllm_kiln.planning.instructions import read_instructions
from vllm_kiln.planning.plan import plan_image

AMD64 = parse_platform("amd64")
BLOCKS = ("after_base", "after_dependencies", "after_vllm", "before_user")


def templated(images, template):
    images.add(
        "mine", 'extends = "cpu"\ntemplate = "x.j2"\nenv.TZ = "UTC"\nlabels.owner = "us"', {"x.j2": template}
    )


def planned(images, template):
    templated(images, template)
    return plan_image(images.load("mine"), AMD64)


def block(text, name="before_user"):
    return f"{{% block {name} %}}{text}{{% endblock %}}\n"


@pytest.mark.parametrize("name", BLOCKS)
@pytest.mark.parametrize(
    "text",
    [
        "RUN mine",
        "RUN mine \\",
        "\nRUN mine \\  \n\n  # the end\n",
        "RUN mine\n# a comment",
        "RUN mine\n# a comment \\",
        "\r\nRUN \\\r\n  mine\r\n",
        "\n# === vllm ===\n# === extra ===\nRUN mine\n",
        "{{- 'RUN mine' -}}",
    ],
)
def test_a_block_adds_its_instruction_and_disturbs_no_other(images, name, text):
    def instructions(plan, mounts):
        return [[line.keyword, *line.words] for line in read_instructions(plan.printed(mounts=mounts))[0]]

    plain, filled = planned(images, ""), planned(images, block(text, name))
    assert [layer.name for layer in filled.layers if layer.needs_network] == [name]
    for mounts in (False, True):
        found = instructions(filled, mounts)
        found.remove(["RUN", "mine"])
        assert found == instructions(plain, mounts)


def test_a_block_on_one_line_ends_its_line(images):
    assert "\nRUN mine\n\nENV HOME=" in planned(images, block("RUN mine")).dockerfile


@pytest.mark.parametrize("start", ["<<EOF", "<<-'EOF'", "<< EOF"])
def test_a_here_document_is_left_as_it_is(images, start):
    text = (
        f"RUN cat {start} >/etc/motd\n# === vllm ===\nCMD is a word \\\nEOF\nRUN echo $(( 1 << 2 )) '<<X'\n"
    )
    plan = planned(images, block(text))
    assert text in plan.layers[-1].block.text
    assert not plan.inputs.notices


def test_comments_and_definitions_may_stand_outside_blocks(images):
    head = '# ours\n{# too #}\n{% extends "Dockerfile.j2" %}\n{% set word = "a" %}\n'
    macro = "{% macro say(it) %}RUN echo {{ it }}{% endmacro %}\n"
    assert "\nRUN echo a\n" in planned(images, head + macro + block("{{ say(word) }}")).dockerfile


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("RUN echo hello\n", ["line 1: 'RUN echo hello' is outside", *BLOCKS]),
        (block("\nRUN a\n") + "\n# note\nENV A=1\n", ["line 6: 'ENV A=1' is outside"]),
        ("{% if true %}\nRUN a\n{% endif %}", ["line 2: 'RUN a' is outside"]),
        ("{% if false %}" + block("RUN a") + "{% endif %}", ["line 1: {% if %} is outside"]),
        ("{{ device }}", ["line 1: {{ ... }} is outside"]),
        ('{% extends "runtime.j2" %}', ["line 1: extending"]),
        ("\n" + block("", "after_vlm"), ["line 2: there is no block 'after_vlm'", *BLOCKS]),
        (block("") + block(""), ["line 2", "twice"]),
        (block("\n{{ self.before_user() }}"), ["line 2", "calls itself"]),
        ("{% macro m() %}{{ m() }}{% endmacro %}" + block("{{ m() }}"), ["calls itself"]),
        (block("\n\n{{ nothing }}"), ["line 3: 'nothing' is undefined"]),
        (block("{{ spec.__class__.__mro__ }}"), ["unsafe"]),
        (block("{{ [].pop() }}{{ '{a}'.format() }}"), ["line 1"]),
        (block("{{ '{a}'.format() }}"), ["line 1"]),
        (block("{{ 1 | nothing }}"), ["line 1", "nothing"]),
        (block('{% include "more.j2" %}'), ["more.j2 cannot be loaded"]),
        (block('{% include "Dockerfile.j2" %}'), ["includes the whole Dockerfile"]),
        (block("{{ " + "(" * 5000 + " }}"), ["nested too deeply"]),
        (block("RUN <<EOF\necho\n"), ["no line 'EOF' ends"]),
        (block("RUN a\n && b\n"), ["'&& b' is not a Dockerfile instruction"]),
        ("\n{% block %}", ["line 2"]),
        (b"\xff", ["UTF-8"]),
    ],
)
def test_a_bad_template_is_explained(kiln, images, template, expected):
    templated(images, template)
    outcome = kiln("--images", images, "--device", "mine", "--dry-run")
    assert outcome.code == 2
    assert [text for text in ("x.j2", *expected) if text not in outcome.err] == []


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ('entrypoint ["/bin/sh"]', "ENTRYPOINT"),
        ("CMD a", "CMD"),
        ("HEALTHCHECK NONE", "HEALTHCHECK"),
        ("USER root", "USER"),
        ("USER 1000\nRUN a", "USER"),
        ('ENV A="b TZ=c" \\\n HOME=/x', "ENV HOME"),
        ("ENV TZ Asia/Tokyo", "ENV TZ"),
        ('LABEL "org.opencontainers.image.title"=a', "LABEL org.opencontainers.image.title"),
        ("LABEL org.opencontainers.image.revision=a", "LABEL org.opencontainers.image.revision"),
        ("LABEL owner=them", "LABEL owner"),
    ],
)
def test_an_instruction_that_is_overridden_is_refused(images, text, named):
    with pytest.raises(UsageError, match=f"line 1: in the block before_user, {named} has no effect"):
        planned(images, block(text))


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (block("FROM other"), "starts another stage"),
        (block("ADD a.tar /opt"), r"List them under \[files]"),
        (block("ONBUILD RUN a", "after_vllm"), "would run in the next layer"),
        (block("USER 10001", "after_vllm"), "end the block as root"),
        (block("ARG TAG=1", "after_base") + block("ARG TAG\nRUN get ${TAG}"), r"\$TAG would be empty"),
    ],
)
def test_an_instruction_that_would_not_do_what_it_says_is_refused(images, template, message):
    with pytest.raises(UsageError, match=message):
        planned(images, template)


@pytest.mark.parametrize(
    "text",
    [
        "USER 1000\nRUN a\nUSER root\nENV A=1\nLABEL team=a\nEXPOSE 9000",
        "USER root\nRUN echo \\\n ENTRYPOINT",
        "USER root\nRUN a\nUSER 10001",
        "ARG TAG=2\nRUN get $TAG",
        "ADD https://files.example/a /a\nCOPY --from=other /b /b",
    ],
)
def test_instructions_that_take_effect_are_kept(images, text):
    assert text in planned(images, block("ARG TAG=1", "after_base") + block(text)).dockerfile


@pytest.mark.parametrize("words", [["--dry-run"], ["render", "--out", "out"]])
def test_an_overridden_instruction_is_a_usage_error(kiln, images, words, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    templated(images, block("ENTRYPOINT a", "after_base"))
    assert kiln(*words, "--images", images, "--device", "mine").code == 2


def scripted(images, script):
    images.add("mine", 'extends = "cpu"\nsteps = [{ script = "a.sh" }]', {"a.sh": script})


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("ending", ["\n", "\r\n"])
def test_a_script_is_the_same_however_it_was_saved(images, encoding, ending):
    script, hashes = "#!/bin/bash\nmkdir /opt/é\n", []
    for content in (script, script.replace("\n", ending).encode(encoding)):
        scripted(images, content)
        hashes.append(current_input_hash(plan_image(images.load("mine"), AMD64).inputs, this_site()))
    assert hashes[0] == hashes[1]


def test_an_installer_with_an_archive_inside_keeps_its_bytes(kiln, images, tmp_path):
    render = ("render", "--images", images, "--device", "mine", "--out", tmp_path / "out")
    installer = b"#!/bin/sh\nexit\n\x1f\x8b\r\n\xff"
    scripted(images, installer)
    assert kiln(*render).code == 0
    assert (tmp_path / "out/mine/step-1/script/a.sh").read_bytes() == installer
    scripted(images, "# caf\xe9\r\nmkdir /opt/team\r\n".encode("latin-1"))
    outcome = kiln(*render)
    assert outcome.code == 2
    assert "UTF-8" in outcome.err
