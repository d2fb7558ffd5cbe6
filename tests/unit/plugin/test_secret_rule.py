import json

import pytest

from vllm_kiln_plugin.secret_finding import mask_arguments, mask_text, secrets_in_variable
from vllm_kiln_plugin.secret_names import is_secret

SECRET_NAMES = [
    "SECRET_KEY",
    "PGPASSWORD",
    "GITHUB_PAT",
    "VLLM_API_KEY",
    "HF_TOKEN",
    "HF_TOKEN_PROD",
    "API_KEY_2",
    "SECRET_KEY_BASE",
    "MYSQL_PWD",
    "DB_PASS",
    "STRIPE_KEY",
    "REDISCLI_AUTH",
    "AWS_SECRET_ACCESS_KEY",
    "AWS_SESSION_TOKEN",
    "AZURE_STORAGE_KEY",
    "PRIVATE_KEY",
    "s3_secret_access_key",
    "apiKey",
    "clientSecret",
    "apikey",
    "X-Api-Key",
    "Authorization",
    "com.example.password",
]
ORDINARY_NAMES = [
    "TOKENIZER_NAME",
    "TOKENIZERS_PARALLELISM",
    "max_tokens",
    "MAX_NUM_BATCHED_TOKENS",
    "eos_token",
    "eos_token_id",
    "KEY_FILE",
    "HF_TOKEN_PATH",
    "PASSWORD_FILE",
    "SECRET_NAME",
    "AWS_ACCESS_KEY_ID",
    "PWD",
    "OLDPWD",
    "PATH",
    "SSH_AUTH_SOCK",
    "ssl-keyfile",
    "CACHE_KEY",
    "GPG_KEY",
    "sort_key",
    "pass_config",
    "post_grad_custom_post_pass",
    "BYPASS",
    "KEYBOARD",
    "token_budget",
    "author",
]


def spellings(name, value):
    """The arguments of a command, in each way that gives that name that value."""
    flag = name.replace(".", "-")
    yield [f"--{flag}", value]
    yield [f"--{flag}={value}"]
    yield [f"--config.{flag}", value]
    yield ["--config", json.dumps({"outer": {name: value}})]
    yield ["--config", json.dumps({name: [value, value]}, indent=1)]
    yield ["--config", json.dumps({"inner": json.dumps({name: value})})]
    yield ["--config", repr({name: value})]
    yield ["--url", f"https://host.example/path?a=1&{name}={value}&b=2"]
    yield ["--options", f"a=1,{name}={value}"]


@pytest.mark.parametrize("name", SECRET_NAMES)
@pytest.mark.parametrize("value", ["made-up", "48151623"])
def test_a_secret_is_masked_wherever_its_name_stands(name, value):
    assert is_secret(name, value)
    for arguments in spellings(name, value):
        assert mask_arguments(arguments) == [word.replace(value, "****") for word in arguments]


@pytest.mark.parametrize("name", ORDINARY_NAMES)
@pytest.mark.parametrize("value", ["some-text", "8192"])
def test_an_ordinary_name_is_left_alone(name, value):
    assert not is_secret(name, value)
    for arguments in spellings(name, value):
        assert mask_arguments(arguments) == arguments


@pytest.mark.parametrize(
    "value",
    [
        "Authorization=Bearer made-up",
        "team=a,authorization=Basic%20made-up",
        "Authorization: Bearer made-up",
        "Server=db;Password=made-up",
        "serve --api-key made-up --port 1",
        "https://host.example/m?sv=1&sig=madeup1a2b3c4d5e6f7g8h9i0j",
    ],
)
def test_a_secret_is_found_inside_a_variable_with_an_ordinary_name(value):
    assert len(list(secrets_in_variable("OPTIONS", value))) == 1


@pytest.mark.parametrize(
    "text",
    [
        "VLLM_API_KEY=${VLLM_API_KEY:?}",
        'export VLLM_API_KEY="$(cat /run/secrets/key)"',
        "GOOGLE_APPLICATION_CREDENTIALS=/run/secrets/account.json",
        "HF_HUB_DISABLE_IMPLICIT_TOKEN=1 hf_token=None",
        "KILN_UPGRADE_TOKEN: is not set",
        "--api-key needs exactly one value",
        'Authorization="Bearer $TOKEN"',
        "--sign-key=cosign.key --sign-key=awskms:///alias/release",
        "id=token,env=GIT_TOKEN",
    ],
)
def test_text_that_only_mentions_a_secret_is_left_alone(text):
    assert mask_text(text) == text


@pytest.mark.parametrize("unit", ["token=", 'token="', '"token":', '"token":["', 'a_key=\\"', "token=0 "])
def test_a_very_long_line_is_no_obstacle(unit):
    assert mask_text(f"{unit * 20_000}\npassword=made-up").endswith("password=****")


def test_the_key_that_lists_ordinary_names_is_not_masked():
    remedy = 'If it is no secret, write not_secret = ["SECRET_KEY"]'
    assert mask_text(remedy) == remedy
    assert is_secret("NOT_SECRET_KEY", "hunter2")
