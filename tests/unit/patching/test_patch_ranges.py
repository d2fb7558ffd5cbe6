"""A company's base device has a patch for one release, and a device further down moves to another."""

import pytest

from unit.patching.made_up_releases import DEVICE, diff, hook, publish_releases

PATCHES = {"fix.patch": diff(versions="<1.1"), "fix.py": hook("vllm", versions={"vllm": "<1.1"})}
LINE = 'remove_patches = ["fix"]'


@pytest.fixture
def run(kiln, images, site_mirror):
    publish_releases(site_mirror)

    def run_on_team(command, patch, keys=""):
        images.add("company", f"{DEVICE}vllm.patches = [{patch!r}]", PATCHES)
        images.add("division", 'extends = "company"')
        images.add("team", f'extends = "division"\nvllm.version = "1.1"\n{keys}', {"step.sh": "true"})
        return kiln(*command.split(), "--images", images, "--device=team", "--platform=amd64")

    return run_on_team


@pytest.mark.parametrize("patch", PATCHES)
@pytest.mark.parametrize("command", ["--dry-run", "patches check"])
def test_it_fails_until_the_named_line_is_added(run, command, patch):
    outcome = run(command, patch)
    assert outcome.code == 4
    assert "team/device.toml:\n" in outcome.err
    assert LINE in outcome.err
    assert run(command, patch, f"vllm.{LINE}").code == 0


@pytest.mark.parametrize("patch", PATCHES)
@pytest.mark.parametrize(
    "keys",
    [
        'vllm.source = "wheel"',
        'vllm.source = "base"\nbase.image = "vendor:1"',
        'steps = [{ script = "step.sh" }]',
    ],
)
def test_a_dry_run_needs_no_source_to_see_the_range(run, patch, keys):
    outcome = run("--dry-run", patch, keys)
    assert outcome.code == 4
    assert "fix: it is for vllm <1.1" in outcome.err
    assert LINE in outcome.err


def test_a_devices_own_patch_is_taken_off_its_list(kiln, images):
    images.add("d", f'{DEVICE}vllm.patches = ["fix.patch"]', {"fix.patch": diff(versions=">=2")})
    outcome = kiln("--dry-run", "--images", images, "--device=d")
    assert "To leave out fix, edit vllm.patches" in outcome.err
    assert "remove_patches" not in outcome.err
