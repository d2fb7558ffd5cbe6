import json

import pytest

from support.devices import CPU_VLLM
from vllm_kiln.devices.catalog import Catalog
from vllm_kiln.errors import UsageError

ORDINARY = (
    'extends = "cpu"\ndescription = "Café"\n\n[python]\npackages = ["orjson>=3"]\n\n[env]\nTZ = "UTC"\n'
)


def problems(images, text):
    images.add("mine", text)
    with pytest.raises(UsageError) as caught:
        images.load("mine")
    return str(caught.value)


def test_child_adds_replaces_and_removes(images):
    images.add("middle", 'extends = "cpu"\npython.packages = ["a", "b==1", "c"]\nenv = { X = "1", Y = 2 }')
    images.add(
        "mine",
        """
        extends = "middle"
        python = { packages = ["B>=2", "d"], remove_packages = ["C", "numba"] }
        vllm.remove_patches = ["cpu-slot-mapping"]
        env.X = "mine"
        """,
    )
    spec = images.load("mine").spec
    assert spec.python.packages == ["a", "B>=2", "d"]
    assert "cpu-slot-mapping" not in spec.vllm.patches
    assert spec.env == {"X": "mine", "Y": "2"}
    assert spec.vllm.version == CPU_VLLM


def test_device_may_extend_the_built_in_one_whose_name_it_takes(images):
    images.add("cpu", ORDINARY)
    assert images.load("cpu").spec.python.packages[-1] == "orjson>=3"


def test_every_problem_is_reported_with_file_and_key(images):
    images.add("middle", 'extends = "cpu"\ndescripton = "x"')
    message = problems(
        images,
        """
        extends = "middle"
        packages = ["a"]
        [vllm]
        version = 0.30
        patches = ["cpu-slot-maping"]
        [python]
        packages = ["ok", "not a package", "./wheels/gone-1-py3-none-any.whl"]
        [env]
        "A B" = "x"
        """,
    )
    mine, middle = (images.path / name / "device.toml" for name in ("mine", "middle"))
    for expected in (
        f"{middle}: descripton: unknown key. Did you mean 'description'?",
        f"{mine}: packages: unknown key. It belongs under [python]",
        f'{mine}: vllm.version: must be text. Quote it: "0.30"',
        "Did you mean 'cpu-slot-mapping'?",
        f"{mine}: python.packages[1]: 'not a package' is neither",
        f"{mine}: python.packages[2]: ",
        f"{mine}: env.A B: 'A B' is not a variable name",
    ):
        assert expected in message


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("vllm.version = 0.32.0", 'Quote the value: vllm.version = "0.32.0"'),
        ("description = \u201cx\u201d", "typographic quotes"),
        ("format = 2", "reads format 1"),
        ('env.A = "two\\nlines"', "line break"),
        ('env.PATH = "/x"', "must keep the image's own folders"),
        ('env.HF_TOKEN = "hf_abcdefgh"', "docker run -e HF_TOKEN"),
        ('env.INDEX = "https://me:hf_abcdefgh@mirror.example"', "password"),
        ('serve.args = ["--api-key", "hf_abcdefgh"]', "stored in the image"),
        ('serve.args = ["--api-k", "hf_abcdefgh"]', "stored in the image"),
        ('base.image = "me:hf_abcdefgh@registry.example/vllm:1"', "docker login"),
        ('base.arm64_image = "me:x/hf_abcdefgh@registry.example/vllm"', "docker login"),
        ('base.os_image = "me:hf_abcdefgh!@registry.example/debian"', "docker login"),
        ('env.PROXY = "me:hf_abcdefgh@proxy:3128"', "password"),
        ('env.DB = "me:x/hf_abcdefgh@db.example/main"', "password"),
        ('env.OPTIONS = "-v --proxy=me:hf_abcdefgh@proxy"', "password"),
        ('env.HF_TOKEN = "<hf_abcdefgh>"', "docker run -e HF_TOKEN"),
        ('env.EOS_TOKEN = "hf_abcdefghABCDEFGHabcdefgh"', "docker run -e EOS_TOKEN"),
        ('env.DB_PASSWORD = "<hf_abcdefgh>"', "docker run -e DB_PASSWORD"),
        ("env.HF_TOKEN = hf_abcdefgh", "Quote the value"),
        ('vllm.source.url = "https://me:hf_abcdefgh/x@mirror.example/v.tar.gz"', "~/.netrc"),
        ('vllm.source.git = "https://me:hf_abcdefgh#x@git/vllm.git"', "~/.netrc"),
        ('vllm.source.url = "https://mirror.example:port/v.tar.gz"', "not a valid URL"),
        ('vllm.patches = ["~nobody/x.patch"]', "neither a file"),
        ('template = "~no-such-user/x.j2"', "does not exist"),
        (f'template = "{"x" * 300}"', "name too long"),
        ("x = y" + " " * 100_000 + '"', "Correct that line"),
        ("x = " + "1" * 5000, "TOML"),
        ('python.packages = "orjson"', "must be a list"),
        ('python.packages = ["nvidia-cublas-cu13"]', "kept out of this image"),
        ('python.remove_packages = ["numbo"]', "Did you mean 'numba'?"),
        ("#" + "x" * 1_000_000, "larger than 1 MB"),
        ("x = " + "[" * 5000, "nested"),
    ],
    ids=lambda value: value[:30],
)
def test_bad_line_is_explained(images, line, expected):
    message = problems(images, f'extends = "cpu"\n{line}\n')
    assert expected in message
    assert "hf_abcdefgh" not in message


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("EOS_TOKEN", "</s>"),
        ("MODEL_PAD_TOKEN", "[PAD]"),
        ("STOP_TOKEN", "END"),
        ("IMAGE_TOKEN", "<|reserved_special_token_0|>"),
        ("USE_AUTH_TOKEN", "false"),
        ("IMAGE", "registry.example:5000/vllm:1@sha256:ab"),
        ("MODEL", "hub:org/name@main"),
        ("REMOTE", "git@git.example:org/name.git"),
        ("REMOTE", "ssh://git@git.example/name.git"),
        ("OWNER", "Contact: team@corp.example, mailto:team@corp.example"),
        ("FEED", "https://feeds.example:8443/feed@Local/simple"),
    ],
)
def test_what_only_looks_like_a_secret_is_taken(images, name, value):
    images.add("mine", f'extends = "cpu"\nenv.{name} = "{value}"\nserve.args = ["--eos-token", "</s>"]')
    assert images.load("mine").spec.env[name] == value


def test_only_the_first_problems_are_listed(images):
    lines = problems(images, "".join(f"key{n} = 1\n" for n in range(10_000))).splitlines()
    assert len(lines) == 21
    assert lines[-1].rpartition(": ")[2] == "and 9980 more."


def test_a_symlink_loop_is_named(images, kiln):
    loop = images.add("mine", "") / "loop.patch"
    loop.symlink_to(loop.name)
    for line in ('vllm.patches = ["loop.patch"]', 'steps = [{ script = "loop.patch/x" }]'):
        assert "Too many levels of symbolic links" in problems(images, f'extends = "cpu"\n{line}')
    for path in (loop, "~no-such-user/x"):
        assert kiln("list", "--images", path).code == 2
        assert kiln("--device", "cpu", "--dry-run", "--vllm-source", path).code == 2
        assert kiln("patches", "export", "--device", "cpu", "--vllm-source", path).code == 2


def test_a_password_in_vllm_source_is_not_shown(kiln):
    outcome = kiln(
        "--device", "cpu", "--dry-run", "--vllm-source", "git+https://me:Zq7/xW@git.example/vllm@main"
    )
    assert outcome.code == 2
    assert "~/.netrc" in outcome.err
    assert "Zq7" not in outcome.err


@pytest.mark.parametrize(
    "pair", [("a/fix.patch", "b/fix.patch"), ("fix.diff", "fix.patch"), ("a/x.py", "x.py")]
)
def test_two_patches_may_not_share_a_name(images, pair):
    images.add("mine", "", dict.fromkeys(pair, ""))
    message = problems(images, f'extends = "cpu"\nvllm.patches = {list(pair)}')
    assert all(str(images.path / "mine" / name) in message for name in pair)


@pytest.mark.parametrize(
    "file",
    [
        "cpu/Device.toml",
        "cpu/device.toml.txt",
        "cpu/devices.toml",
        "cpu/device.yaml",
        "cpu/cpu.toml",
        "cpu.toml",
    ],
)
def test_a_misnamed_file_is_not_passed_over(images, kiln, file):
    for name in ("cpu", "ours"):
        path = images.path / file.replace("cpu", name)
        path.parent.mkdir(exist_ok=True)
        path.write_text(ORDINARY)
        outcome = kiln("--images", images, "--device", name, "--dry-run")
        assert outcome.code == 2
        assert f"{path} is not read" in outcome.err
    assert "is not read" in problems(images, 'extends = "cpu"')
    assert images.load("cuda").built_in
    images.add("cpu", ORDINARY)
    assert not images.load("cpu").built_in


def test_unknown_parent_and_cycle_are_named(images):
    assert "Did you mean 'cpu'?" in problems(images, 'extends = "cpuu"')
    images.add("other", 'extends = "mine"')
    assert "mine -> other -> mine" in problems(images, 'extends = "other"')


def test_chain_may_be_sixteen_files_deep_and_no_more(images):
    for depth in range(2, 17):
        parent = f"d{depth - 1}" if depth > 2 else "cpu"
        images.add(f"d{depth}", f"extends = {parent!r}")
    assert len(images.load("d16").chain) == 16
    assert "deeper than 16" in problems(images, 'extends = "d16"')


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\r\n", "\r"])
def test_file_as_editors_save_it(images, encoding, newline):
    images.add("plain", ORDINARY)
    images.add("saved", "", {"device.toml": ORDINARY.replace("\n", newline).encode(encoding)})
    assert images.load("saved").spec == images.load("plain").spec


def test_names_are_taken_as_people_type_them(images):
    for name in ("acme370", "acme910b"):
        images.add(name, ORDINARY)

    def selected(*selectors):
        return [device.name for device in Catalog([images.path]).select(selectors)]

    assert selected("ACME370", "acme_910b") == selected("acme*") == ["acme370", "acme910b"]
    assert selected("cpu, acme370", "cpu") == ["cpu", "acme370"]
    assert {"cpu", "acme370"} < set(selected("all"))


def test_list_shows_own_devices(kiln, images):
    images.add("mine", ORDINARY)
    listed = {device["name"]: device for device in json.loads(kiln("list", "--json", "--images", images).out)}
    assert listed["mine"]["description"] == "Café"
    assert "Café" in kiln("--images", images, "list").out
