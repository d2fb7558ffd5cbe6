import json
import os
import re

import pytest

from support.devices import CHECKOUT
from support.mirror import PASSWORD
from support.site import locker
from vllm_kiln._util.platforms import parse_platform
from vllm_kiln.devices.catalog import Catalog
from vllm_kiln.devices.variants import as_rehearsal
from vllm_kiln.planning.plan import plan_image

AMD64 = parse_platform("amd64")


def instructions(dockerfile):
    lines = dockerfile.replace("\\\n", " ").splitlines()
    return [line.split() for line in lines if line.strip() and not line.startswith("#")]


@pytest.mark.parametrize("name", Catalog().names())
def test_dockerfile_is_the_golden_one(name):
    """UPDATE_GOLDEN=1 rewrites them."""
    golden = CHECKOUT / "tests/golden" / f"{name}.Dockerfile"
    rendered = plan_image(Catalog().load(name), AMD64).dockerfile
    if os.environ.get("UPDATE_GOLDEN"):
        golden.write_text(rendered)
    assert rendered == golden.read_text()


def test_the_form_for_buildkit_is_short_and_is_the_golden_one(kiln, tmp_path):
    assert (
        kiln("render", "--device=cpu", "--platform=amd64", "--engine=buildkit", "--out", tmp_path).code == 0
    )
    golden, rendered = (
        CHECKOUT / "tests/golden/cpu.buildkit.Dockerfile",
        (tmp_path / "cpu/Dockerfile").read_text(),
    )
    if os.environ.get("UPDATE_GOLDEN"):
        golden.write_text(rendered)
    assert rendered == golden.read_text()
    assert [words[0] for words in instructions(rendered)].count("FROM") <= 4
    assert len(rendered.splitlines()) <= 80


@pytest.mark.parametrize("name", Catalog().names())
def test_built_in_device_is_short_and_its_lock_is_fresh(name):
    device = Catalog().load(name)
    assert len(device.file.read_text().splitlines()) <= 45
    # The real lock of a recipe needs the vendor's own base or index, so users make that.
    if device.spec.base.image and device.spec.vllm.source != "base":
        device = as_rehearsal(device, Catalog())
    assert locker(device).state().is_fresh


@pytest.mark.parametrize(
    "value", ['say "hi"', "$HOME ${X}", "ends\\", "pkg>=1", "{{ 7*7 }}", "# === vllm ===", "<<EOF"]
)
def test_values_add_no_instruction(images, value):
    def keywords(text):
        quoted = json.dumps(text)
        images.add(
            "mine", f'extends = "cpu"\ndescription = {quoted}\nenv.A = {quoted}\nvllm.build_env.B = {quoted}'
        )
        plan = plan_image(images.load("mine"), AMD64)
        return [words[0] for words in instructions(plan.dockerfile)], [layer.name for layer in plan.layers]

    assert keywords(value) == keywords("plain")


def test_description_of_several_lines_becomes_one(images):
    images.add("mine", 'extends = "cpu"\ndescription = """one\nRUN two"""')
    assert 'description="one RUN two"' in plan_image(images.load("mine"), AMD64).dockerfile


def test_context_is_whole_and_holds_no_setting_or_local_path(kiln, images, tmp_path):
    os.environ["PIP_INDEX_URL"] = f"https://me:{PASSWORD}@127.0.0.1:9/simple"
    images.add("mine", 'extends = "cpu"\npython.packages = ["orjson>=3"]')
    outcome = kiln("render", "--images", images, "--device", "mine", "--out", tmp_path / "out")
    assert outcome.code == 0
    assert "will resolve the difference" in outcome.err
    context = tmp_path / "out/mine"
    copies = [words for words in instructions((context / "Dockerfile").read_text()) if words[0] == "COPY"]
    sources = [source for words in copies if not words[1].startswith("--from") for source in words[1:-1]]
    assert sources
    assert [source for source in sources if not (context / source).exists()] == []
    everything = b"".join(path.read_bytes() for path in context.rglob("*") if path.is_file())
    assert b"orjson>=3" in everything
    assert not re.search(f"{PASSWORD}|127.0.0.1:9|{tmp_path}|{CHECKOUT}/".encode(), everything)


def test_render_replaces_only_its_own_files(kiln, tmp_path):
    render = ("render", "--device", "cpu", "--out", tmp_path)
    assert kiln(*render).code == 0
    (tmp_path / "cpu/notes.txt").write_text("mine")
    assert kiln(*render).code == 0
    assert (tmp_path / "cpu/notes.txt").read_text() == "mine"
    (tmp_path / "cpu/.rendered-files").unlink()
    (tmp_path / "cpu/Dockerfile").write_text("by hand")
    assert kiln(*render).code == 2
    assert (tmp_path / "cpu/Dockerfile").read_text() == "by hand"


def test_own_template_fills_a_block(images):
    template = "{% block after_vllm %}\nRUN echo {{ spec.description | shell_word }}\n{% endblock %}"
    images.add("mine", 'extends = "cpu"\ndescription = "a; b"\ntemplate = "x.j2"', {"x.j2": template})
    layers = {layer.name: layer for layer in plan_image(images.load("mine"), AMD64).layers}
    assert layers["after_vllm"].block.text == "RUN echo 'a; b'\n"


@pytest.mark.parametrize("name", ["ascend910b", "ascend-a3", "ascend310p", "vacc"])
def test_arm64_hosts_devices_render_and_lock_with_no_engine(kiln, tmp_path, name):
    words = ("--device", name, "--platform", "linux/arm64")
    assert (
        kiln("lock", *words, "--check").code
        == kiln("render", *words, "--locked", "--out", tmp_path).code
        == 0
    )
    base = Catalog().load(name).spec.base
    assert f'"{base.arm64_image or base.image}"' in (tmp_path / name / "Dockerfile").read_text()


def test_all_devices_with_rehearse_rehearses_those_that_can_be(kiln):
    outcome = kiln("--device", "all", "--rehearse", "--dry-run", "--platform", "amd64")
    bases = dict(re.findall(r"^(\S+): would build.*\n  Base +(\S+)", outcome.out, re.MULTILINE))
    assert (outcome.code, list(bases)) == (0, Catalog().names())
    assert (bases["cpu"], bases["mlu370"]) == ("debian:trixie-slim", "vllm-kiln/stand-in:vllm-0.6")
    for named in ("cpu", "all,CPU"):
        outcome = kiln("--device", named, "--rehearse", "--dry-run")
        assert (outcome.code, "cpu has no rehearsal" in outcome.err) == (2, True)
