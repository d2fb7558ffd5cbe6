"""[files], [labels] and base.dockerfile, before any build."""

import json
import os

import pytest

from vllm_kiln import Kiln, UsageError


def plan(images, text, files=None):
    images.add("team", f'extends = "cpu"\n{text}', files)
    return Kiln(images).plan("team")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('files."/a" = "absent"', "absent does not exist"),
        ('files."a" = "plain"', "must be an absolute path"),
        ('files."/opt/../a" = "plain"', "must be an absolute path"),
        ('files."/a\\nRUN x" = "plain"', "line break"),
        ('files."/a" = "out"', "leads out of the device's folder"),
        ('files."/a" = "up/secret"', "leads out of the device's folder"),
        ('files."/a" = "tree"', "tree/link leads out of the device's folder"),
        ('files."/a" = "dangling"', "links to nothing"),
        ('files."/opt/conda/lib/python3.12/site-packages/torch/x.py" = "plain"', "python.protected"),
        (
            'files."/opt/conda/lib/python3.12/site-packages" = "packages"',
            "torchvision, which python.protected",
        ),
        ('files."/opt/kiln/device.json" = "plain"', "belongs to vllm-kiln"),
        ('serve.start_scripts = ["out"]', "leads out of"),
        ('serve.model = "./up"', "leads out of"),
        ('serve.model = "./absent"', "does not exist"),
        ('python.requirements = ["out"]', "leads out of"),
        ('python.requirements = ["includes"]', "leads out of"),
        ('smoke.checks = "out"', "leads out of"),
        ('base.dockerfile = "out"', "leads out of"),
        ('base = { dockerfile = "plain", image = "x" }', "not both"),
        ('base.secrets = ["hunter2"]', "never the secret itself"),
        ('base.build_args.HF_TOKEN = "hf_abcdefgh"', "would be stored in the image"),
        ('labels."io.vllm-kiln.device" = "x"', "sets this label itself"),
        ('labels.com.example = "x"', "needs quotes"),
    ],
)
def test_a_bad_path_or_name_is_refused_before_any_build(images, text, message):
    files = {
        "plain": "x",
        "includes": "-r out",
        "tree/x": "",
        "dangling/x": "",
        "packages/torchvision/x.py": "",
        "../secret": "key",
    }
    folder = images.add("team", "", files)
    for link, target in {
        "out": "../secret",
        "up": "..",
        "tree/link": "../../secret",
        "dangling/link": "gone",
    }.items():
        (folder / link).symlink_to(target)
    with pytest.raises(UsageError, match=message):
        plan(images, text)


def test_a_files_name_is_never_in_the_dockerfile_and_its_mode_ignores_the_umask(images):
    folder = images.add("team", "", {"run $x.sh": "", "private": "", "conf/a": ""})
    for name, mode in {"run $x.sh": 0o775, "private": 0o600, "conf/a": 0o664, "conf": 0o775}.items():
        (folder / name).chmod(mode)
    found = plan(images, '[files]\n"/opt/it\'s/" = "run $x.sh"\n"/p" = "private"\n"/etc/team" = "conf"')
    (layer,) = (layer for layer in found.layers if layer.name == "files")
    modes = {entry["target"]: entry["mode"] for entry in json.loads(layer.files["files.json"])}
    assert modes == {"/opt/it's/run $x.sh": 0o755, "/p": 0o600, "/etc/team": 0o755, "/etc/team/a": 0o644}
    assert "it's" not in found.dockerfile
    assert str(images) not in json.dumps(found.inputs.document)


@pytest.mark.parametrize(
    ("text", "above_vllm"),
    [
        ("", "model patches team-system packages files plugin"),
        ('vllm.patches = ["a.patch"]', "model team-system packages files patches plugin"),
        ('steps = [{ script = "x" }]', "model team-system packages files step-1 patches plugin"),
    ],
)
def test_what_a_team_adds_lies_above_its_parent_and_below_what_may_need_it(images, text, above_vllm):
    keys = (
        'system.packages = ["curl"]\npython.packages = ["six"]\nfiles."/x" = "x"\nserve.model = "org/name"\n'
    )
    files = {"x": "", "a.patch": "--- a/vllm/x.py\n+++ b/vllm/x.py\n@@ -1 +1 @@\n-a\n+b\n"}
    names = [layer.name for layer in plan(images, keys + text, files).layers]
    assert names == ["base", "dependencies", "vllm", *above_vllm.split()]


def test_a_template_that_copies_a_file_is_pointed_to_files(images):
    block = "{% block after_vllm %}\nCOPY entrypoint.sh /\nCOPY --from=other /a /b\n{% endblock %}"
    with pytest.raises(UsageError, match=r"List them under \[files]"):
        plan(images, 'template = "t.j2"', {"t.j2": block})


@pytest.mark.parametrize("mode", [0o4755, 0o2755])
@pytest.mark.parametrize("source", ["bin/tool", "bin"])
def test_a_setuid_file_is_refused(images, source, mode):
    (images.add("team", "", {"bin/tool": ""}) / "bin/tool").chmod(mode)
    with pytest.raises(UsageError, match="bin/tool is setuid or setgid"):
        plan(images, f'files."/opt/team" = "{source}"')


@pytest.mark.parametrize(("mode", "in_image"), [(0o1777, 0o1777), (0o2775, 0o755)])
def test_a_folder_keeps_its_sticky_bit_and_no_inherited_one(images, mode, in_image):
    (images.add("team", "", {"spool/a": ""}) / "spool").chmod(mode)
    (layer,) = (layer for layer in plan(images, 'files."/spool" = "spool"').layers if layer.name == "files")
    assert json.loads(layer.files["files.json"])[0]["mode"] == in_image


def test_weights_that_git_lfs_has_not_fetched_are_refused(images):
    pointer = "version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n"
    with pytest.raises(UsageError, match="git lfs pull"):
        plan(images, 'files."/opt/lora" = "lora"', {"lora/adapter.safetensors": pointer})


STAGES = """\ufeff# syntax=docker/dockerfile:1\r
ARG TAG=1\r
ARG BASE="vendor/vllm:${TAG}"\r
FROM unused AS other\r
FROM --platform=$BUILDPLATFORM tools:${TOOLS:-2} as Tools\r
FROM $BASE AS final\r
COPY --from=tools /a /a\r
RUN --mount=type=bind,from=third:3,target=/x \\\r
    true\r
FROM final AS debug\r
COPY --from=0 /b /b\r
"""


def test_only_the_images_that_the_target_needs_are_looked_for(images):
    text = '[base]\ndockerfile = "Dockerfile"\ntarget = "final"\nbuild_args.TAG = 7'
    assert set(plan(images, text, {"Dockerfile": STAGES}).inputs.team_dockerfile.parents) == {
        "vendor/vllm:7",
        "tools:2",
        "third:3",
    }


@pytest.mark.parametrize(
    ("edited", "counts"),
    [
        ("app.py", True),
        ("data/keep", True),
        ("data/big", False),
        ("linux-amd64.lock", False),
        (".git/HEAD", False),
    ],
)
def test_what_dockerignore_leaves_decides_whether_the_base_is_built_again(images, edited, counts):
    files = {"Dockerfile": "FROM x", ".dockerignore": "# Large.\r\ndata\r\n!data/keep\r\n", edited: "one"}
    before = plan(images, 'base.dockerfile = "Dockerfile"', files).inputs.team_dockerfile.identity
    os.utime(images.path / "team/Dockerfile", (0, 0))
    after = plan(images, 'base.dockerfile = "Dockerfile"', {edited: "two"}).inputs.team_dockerfile.identity
    assert (after != before) == counts


def test_the_nearest_file_that_names_a_base_decides(images):
    plan(images, 'base.dockerfile = "Dockerfile"', {"Dockerfile": "FROM x"})
    images.add("child", 'extends = "team"\nbase.image = "vendor:1"')
    kiln = Kiln(images)
    assert kiln.plan("child").base_image == "vendor:1"
    assert kiln.plan("child").inputs.team_dockerfile is None
    assert kiln.plan("team", base_image="other:1").inputs.team_dockerfile is None
