"""A team's Dockerfile is read as Docker reads it: its parents, its context, and what its builder must know."""

import io
import os
import tarfile

import pytest

from vllm_kiln._util.platforms import parse_platform
from vllm_kiln.devices.schema import Base
from vllm_kiln.errors import BuildError, UsageError
from vllm_kiln.oci.tars import tar_stream
from vllm_kiln.planning.expansion import expand
from vllm_kiln.planning.team_dockerfile import TeamDockerfile


@pytest.fixture
def read(tmp_path):
    folder = tmp_path / "context"

    def read(dockerfile, files=None, platform="arm64", **base):
        for name, text in {"Dockerfile": dockerfile, **(files or {})}.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(text)
        keys = Base().model_copy(update={"dockerfile": str(folder / "Dockerfile"), **base})
        return TeamDockerfile.of(keys, parse_platform(platform))

    return read


@pytest.mark.parametrize(
    ("word", "expanded"),
    [
        ("$A-${A}x$UNSET", "1.2.3-1.2.3x"),
        ("""'$A'"$A"\\$A""", "$A1.2.3$A"),
        ("${EMPTY:-a}|${EMPTY-a}|${UNSET-a}", "a||a"),
        ("${EMPTY:+a}|${EMPTY+a}|${UNSET+a}|${A:+-$A}", "|a||-1.2.3"),
        ("${UNSET:-${EMPTY:-${A}}}", "1.2.3"),
        ("${A#*.}|${A##*.}|${A%.*}|${A%%.*}|${A#x}", "2.3|3|1.2|1|1.2.3"),
        ("${A/./-}|${A//./}|${A/?.?/x}", "1-2.3|123|x.3"),
        ("${A:?needed}", "1.2.3"),
    ],
)
def test_expansion(word, expanded):
    assert expand(word, {"A": "1.2.3", "EMPTY": ""}) == expanded


@pytest.mark.parametrize(
    ("dockerfile", "parents"),
    [
        ("FROM a AS on-amd64\nFROM b AS on-arm64\nFROM on-${TARGETARCH} AS picked\nFROM Picked", ["b"]),
        ("ARG TARGETARCH\nFROM a:$TARGETOS-$TARGETARCH$TARGETVARIANT", ["a:linux-arm64"]),
        ('ARG A=1 B=\'x\'\nARG C="$B:${A}"\nFROM "$C"', ["x:1"]),
        ("ARG A=1\nARG A\nFROM a:$A", ["a:1"]),
        ("ARG GIVEN=1\nARG B=b:$GIVEN\nFROM $B", ["b:7"]),
        ("FROM a:1${GIVEN}", ["a:1"]),
        ("ARG A=1\nFROM a AS first\nARG A=2\nFROM b:$A", ["b:1"]),
        ("# escape=`\nFROM `\n# A comment.\n  a\nRUN dir c:\\\nCOPY --from=b / /", ["a", "b"]),
        ("FROM python AS python\nFROM python", ["python"]),
        ("FROM later AS first\nFROM b AS later\nFROM first", ["later"]),
        ("FROM a\nFROM b\nFROM scratch\nCOPY --from=0 / /", ["a"]),
        ('FROM a\nRUN --mount="target=/b,from=b" --mount=from="c",target=/c tool --from=d', ["a", "b", "c"]),
        ("FROM a\nRUN <<EOF\nFROM b\nfrom c import d\nEOF\n", ["a"]),
        ("FROM a AS first\nONBUILD COPY --from=b / /\nFROM first", ["a", "b"]),
    ],
)
def test_parents(read, dockerfile, parents):
    assert read(dockerfile, build_args={"GIVEN": "7"}).parents == parents


def test_a_parent_is_needed_for_the_platform_of_its_from(read):
    source = read("ARG P=linux/x86_64\nFROM --platform=$P a AS tools\nFROM b\nCOPY --from=tools / /")
    assert source.platform_of("a") == "linux/amd64"
    assert source.platform_of("b") == "linux/arm64"


@pytest.mark.parametrize(
    ("dockerfile", "message"),
    [
        ("ARG BASE\nFROM $BASE", "no image. Give its arguments in base.build_args"),
        ("FROM a:$TAG", "'a:', which is no image"),
        ("FROM ${BASE:?}", "BASE needs a value"),
        ("FROM ${BASE", "cannot be expanded"),
        ("FROM a\nFORM b", "not a Dockerfile instruction"),
        ("# Nothing.", "it has no FROM"),
    ],
)
def test_a_dockerfile_whose_parents_cannot_be_told_is_refused(read, dockerfile, message):
    with pytest.raises(UsageError, match=message):
        read(dockerfile)


def test_the_builder_is_left_no_image_to_choose(read):
    lines = [
        "# syntax=docker/dockerfile:1",
        "# escape=`",
        "ARG A=a:$TARGETARCH",
        "FROM unused AS other",
        "RUN false",
        "FROM $A",
        "RUN --mount=from=b,target=/b `",
        "  <<EOF",
        "echo from=b",
        "EOF",
    ]
    stages = read("\n".join(lines)).stages
    names = {parent: f"ours-{parent.name}" for parent in stages.parents}
    assert stages.text_for_builder(names, keeps_syntax=False).split("\n") == [
        "# escape=`",
        "",
        'ARG A="a:arm64"',
        "FROM scratch AS other",
        "",
        "FROM --platform=linux/arm64 ours-a:arm64",
        "",
        "RUN --mount=from=ours-b,target=/b   <<EOF",
        "echo from=b",
        "EOF",
    ]


def test_a_named_context_takes_the_place_of_an_image_or_a_stage(read, tmp_path):
    contexts = {"tools": "docker-image://other:1", "extra": str(tmp_path / "context/more")}
    dockerfile = "FROM a AS tools\nCOPY --from=b / /\nFROM tools\nCOPY --from=extra / /"
    before = read(dockerfile, {".dockerignore": "more", "more/file": "one"}, contexts=contexts)
    assert before.parents == ["other:1"]
    assert read(dockerfile, {"more/file": "two"}, contexts=contexts).identity != before.identity


@pytest.mark.parametrize(
    ("patterns", "path", "is_sent"),
    [
        ("readme.md", "README.md", True),
        ("*.md", "docs/a.md", True),
        ("**/*.md", "docs/deep/a.md", False),
        ("**/*.md", "a.md", False),
        ("**.md", "docs/a.md", False),
        ("/docs/", "docs/a.md", False),
        ("./x/../docs", "docs/a.md", False),
        ("docs/**", "docs/deep/a.md", False),
        ("a[!b]", "ac", True),
        ("a[^b]", "ac", False),
        ("a\\*", "ab", True),
        ("a+b(1)", "a+b(1)", False),
        (" #a", "#a", False),
        ("#a", "#a", True),
        ("*\n! src/*/keep", "src/deep/keep", True),
        ("*\n!**/*.py", "src/deep/a.py", True),
        ("*\n!src\nsrc/deep", "src/deep/a.py", False),
        ("**/a.py\n!src", "src/a.py", False),
        (".", "a", True),
    ],
)
def test_dockerignore(read, patterns, path, is_sent):
    members = read("FROM a", {".dockerignore": patterns, path: ""}).context.members
    assert (path in members) == is_sent


@pytest.mark.parametrize("pattern", ["!", "a[", "a[z-a]"])
def test_a_pattern_that_docker_refuses_is_refused(read, pattern):
    with pytest.raises(UsageError, match="is no pattern"):
        read("FROM a", {".dockerignore": pattern})


@pytest.mark.parametrize(
    ("instruction", "edited", "counts"),
    [
        ("COPY .venv /venv", ".venv/lib/a.py", True),
        ('COPY ["./.v*/lib", "/lib"]', ".venv/lib/a.py", True),
        ("COPY . /all", ".venv/lib/a.py", True),
        ("COPY $FOLDER /all", ".venv/lib/a.py", True),
        ("RUN --mount=source=.git,target=/git true", ".git/HEAD", True),
        ("RUN --mount=type=cache,target=/cache true", ".git/HEAD", False),
        ("COPY src /src", "src/__pycache__/a.pyc", True),
        ("COPY src /src", ".venv/lib/a.py", False),
        ("COPY --from=b . /all", ".venv/lib/a.py", False),
        ("COPY . /all", "linux-amd64.lock", False),
        ("COPY linux-amd64.lock /", "linux-amd64.lock", True),
    ],
)
def test_a_file_is_sent_exactly_if_it_counts(read, instruction, edited, counts):
    before = read(f"FROM a\n{instruction}", {edited: "one"})
    after = read(f"FROM a\n{instruction}", {edited: "two"})
    assert (after.identity != before.identity) == counts
    archive = tarfile.open(fileobj=io.BytesIO(b"".join(tar_stream(after.context.tar_entries()))))  # noqa: SIM115
    assert (edited in archive.getnames()) == counts


def test_modes_links_and_empty_folders_count_and_are_copied(read, tmp_path):
    folder = read("FROM a", {"key": "one"}).context.folder
    (folder / "link").symlink_to("absent")
    (folder / "empty").mkdir()
    before = read("FROM a").identity
    (folder / "key").chmod(0o400)
    source = read("FROM a")
    assert source.identity != before
    source.context.copy_to(tmp_path / "copy")
    assert (tmp_path / "copy/key").stat().st_mode & 0o777 == 0o400
    assert os.readlink(tmp_path / "copy/link") == "absent"
    assert (tmp_path / "copy/empty").is_dir()


def test_a_file_that_changed_since_it_was_hashed_is_not_sent(read, tmp_path):
    context = read("FROM a", {"file": "one"}).context
    (context.folder / "file").write_text("two")
    with pytest.raises(BuildError, match="changed after this run had read it"):
        context.copy_to(tmp_path / "copy")


@pytest.mark.parametrize(
    ("mounts", "is_optional"),
    [
        (["id=key,required=false"], True),
        (["target=/run/key,required=false"], True),
        (["id=key"], False),
        (["id=key,required=false", "id=key,required"], False),
        (["id=other,required=false"], False),
    ],
)
def test_a_secret_is_optional_if_each_mount_says_so(read, mounts, is_optional):
    dockerfile = "FROM a\n" + "".join(f"RUN --mount=type=secret,{mount} true\n" for mount in mounts)
    assert read(dockerfile).is_optional_secret("key") == is_optional
