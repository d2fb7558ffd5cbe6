"""The `model-info` step of an image for an accelerator, with a tiny model registry in vLLM's place."""

import time

import pytest

from support.devices import docker
from support.engine import READ_PATCH, build, built_layers, never_built_patch
from support.small_registry import FILES

CARD = 'extends = "fixture"\nhardware = { name = "Fake card", card_nodes = ["/dev/fake{n}"] }\n'
WITH_REGISTRY = f'{CARD}steps = [{{ script = "step.sh" }}]\nvllm.patches = ["read.patch"]'
ADD_REGISTRY = f"""python -B - <<'END'
import pathlib, py_compile, sysconfig
for name, text in {FILES!r}.items():
    file = pathlib.Path(sysconfig.get_path("purelib"), name)
    file.parent.mkdir(parents=True, exist_ok=True)
    if not file.exists():
        file.write_text(text)
        py_compile.compile(file, invalidation_mode=py_compile.PycInvalidationMode.CHECKED_HASH)
END
"""
ASK = "from vllm.model_executor.models.registry import ModelRegistry as r; print(r.models['child'].inspect_model_cls())"


def test_a_vllm_with_no_such_cache_builds_and_says_so(images):
    # The note comes from the step as it runs, so the layer below it must be new.
    below = {"step.sh": f"echo {time.time_ns()} > /opt/new"}
    images.add("unfilled", f'{CARD}steps = [{{ script = "step.sh" }}]', below)
    output, _ = build(images, "unfilled", "--no-smoke")
    assert "note: The model-information cache is not filled: this vLLM has no such cache." in output


def test_the_layer_outlasts_a_change_of_patch_and_serves_any_user(images):
    for _ in range(2):
        patch, _ = never_built_patch()
        images.add("filled", WITH_REGISTRY, {"step.sh": ADD_REGISTRY, "read.patch": patch})
        output, image = build(images, "filled", "--no-smoke")
    assert built_layers(output) == ["patches", "plugin"]
    options = ("--rm", "--network=none", "--read-only", "--user=4321", "--entrypoint=python")
    empty_cache = ("--tmpfs=/cache:mode=1777", "--env=VLLM_CACHE_ROOT=/cache")
    assert docker("run", *options, *empty_cache, image["id"], "-c", ASK) == "_ModelInfo(supports_pp=True)"


@pytest.mark.large
def test_a_builder_stores_the_same_files(images):
    images.add("filled", WITH_REGISTRY, {"step.sh": ADD_REGISTRY, "read.patch": READ_PATCH.format(8)})
    _, ours = build(images, "filled", "--no-smoke")
    _, theirs = build(images, "filled", "--no-smoke", "--engine=buildkit")
    listing = "cd /opt/kiln/modelinfos && stat -c '%n %a %u' . * && sha256sum *"
    options = ("run", "--rm", "--network=none", "--entrypoint=sh")
    assert docker(*options, theirs["id"], "-c", listing) == docker(*options, ours["id"], "-c", listing)
