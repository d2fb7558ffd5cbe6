"""A flag that vLLM does not have is found before any build."""

import pytest
from made_up_releases import DEVICE, release

from support.mirror import tarball

FLAGS = {
    "vllm/engine/arg_utils.py": "\n".join(
        f"parser.add_argument('--{name}')"
        for name in (
            "max-model-len",
            "max-num-seqs",
            "max-num-batched-tokens",
            "enforce-eager",
            "tensor-parallel-size",
        )
    ),
    "vllm/entrypoints/openai/cli_args.py": "class FrontendArgs:\n    chat_template: str\n",
}
ON_A_BASE = 'base = { image = "card", python = "3.12", glibc = "2.35" }\nvllm = { version = "1.0", source = "base" }\n'


@pytest.fixture
def dry_run(kiln, images, site_mirror):
    files = {f"vllm-1.0/{path}": text for path, text in (release("") | FLAGS).items()}
    site_mirror.publish(("vllm-1.0.tar.gz", tarball(files, "gz")))

    def run(text, files=None, start=DEVICE):
        images.add("mine", start + text, files)
        return kiln("--images", images, "--device=mine", "--dry-run")

    return run


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ('"--max-model-length", "8"', "no flag --max-model-length. Did you mean --max-model-len?"),
        ('"--enforce-egaer"', "Did you mean --enforce-eager?"),
        ('"-max-model-len", "8"', "Did you mean --max-model-len?"),
        ('"--max-num", "8"', "Did you mean --max-num-seqs?"),
        ('"--zzz"', "no flag --zzz."),
        ('"--max-model-len 8"', "are one entry"),
        ('"--chat-template", "./chat.jinja"', "under [files]"),
    ],
)
@pytest.mark.parametrize("table", ["serve", "smoke"])
def test_a_mistake_stops_a_dry_run(dry_run, table, words, said):
    outcome = dry_run(f"{table}.args = [{words}]")
    assert outcome.code == 2
    assert f"device.toml: {table}.args: " in outcome.err
    assert said in outcome.err


def test_every_spelling_that_vllm_takes_passes(dry_run):
    words = (
        '"--max_model_len=8", "--no-enforce-eager", "-tp", "2", "--max-num-s", "4", "--chat-template", "/a"'
    )
    assert dry_run(f"serve.args = [{words}]").code == 0


def test_the_keys_of_a_config_file_in_the_image_are_checked_too(dry_run):
    text = 'serve.args = ["--config", "/etc/team/a.yaml"]\nfiles."/etc/team/" = "a.yaml"'
    outcome = dry_run(text, {"a.yaml": "max-model-lenn: 8"})
    assert outcome.code == 2
    assert "Did you mean --max-model-len?" in outcome.err


@pytest.mark.parametrize(
    ("serve", "code"),
    [
        ('{ args = ["--enable-card-graph"] }', 0),
        ('{ args = ["--max-model-lens"] }', 2),
        ('{ args = ["--max-model-lens"], extra_flags = ["--max-model-lens"] }', 0),
    ],
)
def test_a_vendors_vllm_may_have_flags_of_its_own(dry_run, serve, code):
    assert dry_run(f"serve = {serve}", start=ON_A_BASE).code == code


def test_a_flag_that_the_devices_patch_adds_passes(dry_run):
    patch = "--- /dev/null\n+++ b/vllm/more.py\n@@ -0,0 +1 @@\n+team_mode = False\n"
    assert dry_run('vllm.patches = ["a.patch"]\nserve.args = ["--team-mode"]', {"a.patch": patch}).code == 0
