"""What a device must say before it is built on a base of the user's."""

import pytest

from vllm_kiln import Kiln, UsageError
from vllm_kiln.planning.choices import inherits_portable_mode, refuse_replacing_vllm

ON_DOCKERFILE = 'base.dockerfile = "Dockerfile"\n'


def plan(images, text, dockerfile="FROM x", parent="cpu", **options):
    images.add("team", f'extends = "{parent}"\n{text}', {"Dockerfile": dockerfile})
    return Kiln(images).plan("team", **options)


@pytest.mark.parametrize(
    ("text", "dockerfile", "options"),
    [
        (ON_DOCKERFILE, "FROM vllm/vllm-openai:v0.36.0", {}),
        (ON_DOCKERFILE, "ARG FROM=nvidia/cuda:13.0.0-base\nFROM $FROM AS a\nFROM a", {}),
        ('base.image = "mirror.example/pytorch/pytorch:2.9.0-cuda12.8-cudnn9-runtime"', "", {}),
        ("", "", {"base_image": "rocm/vllm:latest"}),
    ],
)
def test_portable_mode_is_not_inherited_onto_a_well_known_gpu_image(images, text, dockerfile, options):
    with pytest.raises(UsageError, match=r"write portable = true under \[serve]"):
        plan(images, text, dockerfile, **options)


@pytest.mark.parametrize(
    ("text", "dockerfile", "parent"),
    [
        ("serve.portable = true", "FROM vllm/vllm-openai:v0.36.0", "cpu"),
        ("", "FROM vllm/vllm-openai:v0.36.0", "cuda"),
        ("", "FROM vllm/vllm-openai-cpu:v0.36.0", "cpu"),
        ("", "FROM nvidia/cuda:13.0.0-devel AS tools\nFROM debian\nCOPY --from=tools /a /a", "cpu"),
    ],
)
def test_a_base_that_agrees_with_its_device_is_planned(images, text, dockerfile, parent):
    assert plan(images, ON_DOCKERFILE + text, dockerfile, parent).base_image == "vllm-kiln/base:team"


@pytest.mark.parametrize(
    ("parent", "child", "is_open"),
    [
        ("serve.portable = true", 'base.image = "ours"', True),
        ('base.image = "ours"', "serve.portable = true", False),
        ('base.image = "ours"\nserve.portable = true', "", False),
        ("", "", False),
    ],
)
def test_only_a_file_that_knows_the_base_can_choose_for_it(images, parent, child, is_open):
    images.add("company", f'extends = "cpu"\n{parent}')
    assert inherits_portable_mode(plan(images, child, parent="company").device) == is_open


@pytest.mark.parametrize(
    ("text", "options"), [(ON_DOCKERFILE, {}), ('base.image = "ours"', {}), ("", {"base_image": "ours"})]
)
def test_the_vllm_of_a_users_base_is_not_replaced_unasked(images, text, options):
    with pytest.raises(UsageError, match=r'write source = "base" and version = "0\.35\.0"'):
        refuse_replacing_vllm(plan(images, text, **options).device, "0.35.0+team")


@pytest.mark.parametrize("source", ["base", "sdist"])
def test_either_source_settles_it(images, source):
    assert not plan(images, f'{ON_DOCKERFILE}vllm.source = "{source}"').device.leaves_open("vllm.source")


def test_the_flag_for_a_source_settles_it(images, tmp_path):
    (tmp_path / "vllm.tar.gz").write_text("")
    device = plan(images, ON_DOCKERFILE, vllm_source=str(tmp_path / "vllm.tar.gz")).device
    assert not device.leaves_open("vllm.source")


@pytest.mark.parametrize(
    "dockerfile",
    [
        'FROM x\nENTRYPOINT ["/start.sh"]',
        'FROM x AS a\nCMD ["--max-model-len", "2048"]\nFROM a',
        "FROM x\nENTRYPOINT vllm serve --dtype half",
    ],
)
def test_a_dockerfiles_own_command_is_not_dropped_unasked(images, dockerfile):
    with pytest.raises(UsageError, match=r"write start_scripts = \[]"):
        plan(images, ON_DOCKERFILE, dockerfile)


@pytest.mark.parametrize(
    ("text", "dockerfile"),
    [
        ("serve.start_scripts = []", 'FROM x\nENTRYPOINT ["/start.sh"]'),
        ('serve.args = ["--dtype", "half"]', "FROM x\nCMD vllm serve --dtype half"),
        ("", 'FROM x\nENTRYPOINT ["vllm", "serve"]\nCMD []'),
        ("", 'FROM x\nENTRYPOINT ["/start.sh"]\nFROM y\nCMD ["/bin/bash"]'),
    ],
)
def test_a_command_that_is_carried_over_or_adds_nothing_is_accepted(images, text, dockerfile):
    assert plan(images, ON_DOCKERFILE + text, dockerfile).inputs.team_dockerfile.text == dockerfile


CHECK = 'smoke.checks = [{{ name = "a", prompt = "b", contains = "c", request.{} = 1 }}]\n'


@pytest.mark.parametrize("key", ["guided_json", "max_new_tokens", "extra_body"])
def test_a_request_key_that_the_devices_release_ignores_is_refused_before_a_build(images, key):
    with pytest.raises(UsageError, match=f"ignores request.{key}"):
        plan(images, CHECK.format(key))


@pytest.mark.parametrize(
    "text", ['vllm.version = "0.11.0"', 'vllm.version = "9.0.0"', 'base.image = "fork"\nvllm.source = "base"']
)
def test_a_key_that_another_vllm_may_read_is_left_to_its_server(images, text):
    (check,) = plan(images, CHECK.format("guided_json") + text).device.spec.smoke.checks
    assert check.request == {"guided_json": 1}
