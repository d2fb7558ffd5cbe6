from types import SimpleNamespace

import pytest

from vllm_kiln import UsageError
from vllm_kiln._util.masking import redact_arguments
from vllm_kiln.building.bases import added_variables
from vllm_kiln.devices.catalog import Catalog
from vllm_kiln.devices.secrets import stored_secrets
from vllm_kiln.planning.team_files import team_files

CHECK = 'name = "a", prompt = "Hello", contains = "b", extra_keys = ["login"]'
SETTINGS = [
    'env.SECRET_KEY = "made-up"',
    'env.PGPASSWORD = "made-up"',
    'env.GITHUB_PAT = "made-up"',
    "env.VLLM_API_KEY = 48151623",
    'env.OTEL_EXPORTER_OTLP_HEADERS = "Authorization=Bearer made-up"',
    'env.WEIGHTS = "https://host.example/model?access_token=made-up"',
    'base.build_args.SECRET_KEY = "made-up"',
    'vllm.build_env.SECRET_KEY = "made-up"',
    'vllm.source.url = "https://host.example/vllm.tar.gz?private_token=made-up"',
    'steps = [{ package = "six", env.SECRET_KEY = "made-up" }]',
    'labels."com.example.password" = "made-up"',
    """serve.args = ["--model-loader-extra-config", '{"s3_secret_access_key": "made-up"}']""",
    'smoke.args = ["--kv-transfer-config.extra.password=made-up"]',
    'smoke.forced_args = ["--hf-tok", "made-up"]',
    'rehearsal.args = ["--api-key", "48151623"]',
    'rehearsal.cpu_mode.SECRET_KEY = "made-up"',
    f'smoke.checks = [{{ {CHECK}, request.login.api_key = "made-up" }}]',
    f'smoke.checks = [{{ {CHECK}, request.login = "https://me:made-up@host.example/a.png" }}]',
    'serve.start_scripts = ["start.sh"]',
]


@pytest.mark.parametrize("setting", SETTINGS)
def test_a_secret_is_refused_and_not_shown(images, setting):
    images.add("mine", f'extends = "cpu"\n{setting}', {"start.sh": "export HF_TOKEN=made-up"})
    with pytest.raises(UsageError, match="would be stored in the image") as raised:
        images.load("mine")
    assert "made-up" not in str(raised.value)
    assert "48151623" not in str(raised.value)


def test_a_parents_secret_is_refused_although_the_child_replaces_it(images):
    images.add("parent", 'extends = "cpu"\nenv.SECRET_KEY = "made-up"')
    images.add("mine", 'extends = "parent"\nenv.SECRET_KEY = ""')
    with pytest.raises(UsageError, match=r"parent/device\.toml: env\.SECRET_KEY"):
        images.load("mine")


def test_an_allowed_name_is_inherited_and_only_its_stored_value_is_shown(images):
    images.add("parent", 'extends = "cpu"\nnot_secret = ["ROUTING_TOKEN"]')
    images.add("mine", 'extends = "parent"\nserve.args = ["--routing-token", "blue-pool"]')
    arguments = images.load("mine").spec.serve.args
    assert redact_arguments(arguments) == ["--routing-token", "blue-pool"]
    assert redact_arguments(["--routing-token", "another-value"]) == ["--routing-token", "****"]


def test_allowing_one_name_allows_no_other(images):
    images.add("mine", 'extends = "cpu"\nnot_secret = ["A_TOKEN"]\nenv = { A_TOKEN = "a", B_TOKEN = "b" }')
    with pytest.raises(UsageError, match="B_TOKEN"):
        images.load("mine")


def test_no_built_in_device_is_taken_to_hold_a_secret():
    for device in Catalog().select(["all"]):
        assert list(stored_secrets(device.spec, [])) == []


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("vllm.yaml", "port: 8000\napi-key: [made-up]\n"),
        ("vllm.yml", "a: &a 1\nb: *a\nhf_token: made-up\n"),
        ("store.json", '{"s3": {"secretKey": "made-up"}}'),
        ("tool.toml", 'index = "https://me:made-up@host.example"'),
        (".env", "export DB_PASSWORD='made-up'\n"),
        ("pip.conf", "[global]\nindex-url = https://me:made-up@host.example/simple\n"),
        (".netrc", "machine host.example login me password made-up\n"),
    ],
)
def test_a_copied_file_of_settings_may_hold_no_secret(images, name, text):
    images.add("mine", 'extends = "cpu"\nfiles."/opt/team" = "team"', {f"team/{name}": text})
    with pytest.raises(UsageError, match="would be stored in the image") as raised:
        team_files(images.load("mine"))
    assert "made-up" not in str(raised.value)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("vocab.json", '{"password": 3785, "secret": 21078, "token": 30001}'),
        ("tokenizer_config.json", '{"eos_token": "<|im_end|>", "add_bos_token": false, "unk_token": "UNK"}'),
        ("vllm.yaml", "max-num-batched-tokens: 8192\nssl-keyfile: /run/tls.key\napi-key: ${KEY}\n"),
        (".env.example", "DB_PASSWORD=change-me\n"),
        ("broken.json", "{"),
        ("weights.json", b"\xff\x00"),
    ],
)
def test_an_ordinary_file_is_copied(images, name, text):
    images.add("mine", f'extends = "cpu"\nfiles."/opt/team/" = "{name}"', {name: text})
    assert name.encode() in team_files(images.load("mine")).inputs["files.json"]


def test_a_secret_that_a_bases_shell_sets_is_not_made_a_variable_of_the_image():
    found = {"SDK_HOME": "/opt/sdk", "PGPASSWORD": "made-up", "SDK_KEY": "blue"}
    assert list(added_variables(SimpleNamespace(config={}), found, ["SDK_KEY"])) == ["SDK_HOME", "SDK_KEY"]
