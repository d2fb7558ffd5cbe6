import json

import pytest

from support.records import record
from vllm_kiln import Kiln, UsageError
from vllm_kiln.building.manifest import Manifest
from vllm_kiln.devices.reading import read_checks
from vllm_kiln.devices.team_checks import TeamCheck
from vllm_kiln.evidence.rules import judge
from vllm_kiln.proving.team_checks import judge_team_check, request_of, run_team_check

SCHEMA = {"type": "object", "required": ["city"], "properties": {"city": {"type": "string"}}}
TOOL = {"tool": "weather", "request": {"tools": [{"function": {"name": "weather", "parameters": SCHEMA}}]}}


def answered(text=None, calls=(), **keys):
    message = {
        "content": text,
        "tool_calls": [{"function": {"name": name, "arguments": it}} for name, it in calls],
    }
    response = {"status": 200, "body": json.dumps({"choices": [{"message": message}]})}
    return judge_team_check(TeamCheck(name="ours", prompt="?", **keys), response)


@pytest.mark.parametrize(
    ("keys", "right", "wrong", "detail"),
    [
        ({"contains": ["Paris", "France"]}, "Paris, France", "Paris", "does not contain 'France'"),
        ({"matches": r"^\d+$"}, "42", "42 or so", "does not match"),
        ({"json_schema": SCHEMA}, '{"city": "Paris"}', '{"city": 1}', "at $.city"),
        ({"json_schema": SCHEMA}, '{"city": "Paris"}', "Paris", "is not JSON"),
        ({"contains": "a"}, "a", None, "does not contain"),
    ],
)
def test_an_answer_must_hold_what_the_check_says(keys, right, wrong, detail):
    assert answered(right, **keys).status == "passed"
    assert answered(wrong, **keys).status == "failed"
    assert detail in answered(wrong, **keys).detail


@pytest.mark.parametrize(
    ("calls", "status"),
    [
        ([("time", "{}"), ("weather", '{"city": "Paris"}')], "passed"),
        ([("weather", '{"city": "Rome"}')], "failed"),
        ([("weather", '{"town": "Paris"}')], "failed"),
        ([("time", '{"city": "Paris"}')], "failed"),
        ([], "failed"),
    ],
)
def test_a_tool_must_be_called_with_arguments_that_fit_it(calls, status):
    assert answered("weather Paris", calls, contains="Paris", **TOOL).status == status


def test_a_schema_fetches_nothing():
    assert (
        "cannot be checked against"
        in answered("{}", json_schema={"$ref": "http://127.0.0.1:9/s.json"}).detail
    )


def test_the_request_is_greedy_unless_the_check_says_otherwise():
    check = TeamCheck(name="a", prompt="Hi", path="/v1/completions", request={"max_tokens": 3}, contains="x")
    assert request_of(check, "m")["body"] == {"model": "m", "temperature": 0, "max_tokens": 3, "prompt": "Hi"}


def test_only_the_same_check_lifts_its_failure():
    def tested(text, wanted):
        check = answered(text, contains=wanted)
        checks = [*record("cpu").checks, check]
        return record("cpu", checks=checks, evidence="cpu" if check.status == "passed" else "none")

    failure = tested("Rome", "Paris")
    assert judge([failure, record("cpu")]).is_blocked
    assert judge([failure, tested("Rome", "R")]).is_blocked
    assert not judge([failure, tested("Paris", "Paris")]).is_blocked


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "one or more"),
        ('[[checks]]\nname = "a"\nprompt = "b"', "say what the answer must contain"),
        ('[[checks]]\nname = "a"\nprompt = "b"\ncontains = ""', "not some text"),
        (
            '[[checks]]\nname = "a"\nprompt = "b"\ncontain = "c"',
            r"checks\[0\].contain: unknown key. Did you mean 'contains'",
        ),
        ('[[checks]]\nname = "a"\ncontains = "c"', "exactly one of prompt"),
        ('[[checks]]\nname = "a"\nprompt = "b"\nmatches = "("', "not a regular expression"),
        ('[[checks]]\nname = "a"\nprompt = "b"\njson_schema.type = "text"', "not a JSON schema"),
        ('[[checks]]\nname = "a"\nprompt = "b"\ntool = "t"\n' * 2, "two checks are called 'a'"),
        ("format = 2", "reads format 1"),
    ],
)
def test_a_check_that_is_wrong_or_cannot_fail_is_refused(tmp_path, text, message):
    (tmp_path / "checks.toml").write_text(text)
    with pytest.raises(UsageError, match=message):
        read_checks(tmp_path / "checks.toml")


def written(tmp_path, keys):
    (tmp_path / "checks.toml").write_text(f'[[checks]]\nname = "a"\nprompt = "b"\n{keys}')
    return read_checks(tmp_path / "checks.toml")[0]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ('matches = "Berlin|Madrid|"', "found even in an empty answer"),
        ("matches = '\\d*'", "found even in an empty answer"),
        ('matches = "(Paris)?"\ncontains = "a"', "found even in an empty answer"),
        ('json_schema = { typ = "array" }', "'typ' is not a keyword.*Did you mean 'type'"),
        ('json_schema = { type = "object", requierd = ["a"] }', "Did you mean 'required'"),
        ('json_schema = { type = "array", items.anyOf = [{ minlength = 1 }] }', "Did you mean 'minLength'"),
        ('json_schema = { type = "object", "$defs".a.enun = [1] }', "'enun' is not a keyword"),
        ('json_schema = { city = { type = "string" } }', "belongs under `properties`"),
        ('json_schema = { title = "A city", format = "email" }', "any JSON fits"),
        ("json_schema = { properties.city = {}, required = [], minItems = 0 }", "any JSON fits"),
        ('json_schema = { anyOf = [{ type = "object" }, {}], pattern = ".*" }', "any JSON fits"),
        ('json_schema = { items."$ref" = "#", additionalProperties = true }', "any JSON fits"),
        ('tool = "t"\nrequest.tools = [{ function.parameters.requird = ["a"] }]', r"tools\[0].*'requird'"),
        ('contains = "c"\nrequest.response_format.json_schema.schema.tpye = "object"', "'tpye'"),
        ('contains = "c"\nrequest.max_token = 1', "ignores request.max_token. Did you mean 'max_tokens'"),
        ('contains = "c"\npath = "/v1/completions"\nrequest.temprature = 1', "Did you mean 'temperature'"),
    ],
)
def test_a_check_that_proves_less_than_it_says_is_refused(tmp_path, keys, message):
    with pytest.raises(UsageError, match=message):
        written(tmp_path, keys)


@pytest.mark.parametrize(
    "keys",
    [
        "matches = '(?s)^(?!.*sorry).+'",
        'json_schema = { properties.typ.const = { anything = 1 }, x-owner = "us" }',
        'json_schema = { "$ref" = "#/$defs/city", "$defs".city = { type = "string", nullable = true } }',
        'json_schema = { "$schema" = "http://json-schema.org/draft-07/schema#", dependencies.a = ["b"] }',
        'json_schema = { pattern = "^[^<]*$" }',
        "json_schema = { additionalProperties = false }",
        'contains = "c"\nrequest = { guided_json = {}, structured_outputs = {}, top_a = 1 }',
        'contains = "c"\nrequest.max_token = 1\nextra_keys = ["max_token"]',
    ],
)
def test_a_check_that_can_fail_is_accepted(tmp_path, keys):
    assert list(written(tmp_path, keys).flaws()) == []


def optional(schema):
    return {"anyOf": [schema, {"type": "null"}]}


def table(**properties):
    return {"type": "object", "properties": properties, "additionalProperties": True}


BODY = {"content": {"application/json": {"schema": {"$ref": "#/components/schemas/Chat"}}}}
DESCRIPTION = {
    "paths": {"/v1/chat/completions": {"post": {"requestBody": BODY}}},
    "components": {
        "schemas": {
            "Chat": table(
                top_a={"type": "number"},
                chat_template_kwargs=optional({"type": "object"}),
                tools=optional({"type": "array", "items": {"$ref": "#/components/schemas/Tool"}}),
            ),
            "Tool": table(function=table(name={"type": "string"})),
        }
    },
}


def served(check, description=DESCRIPTION):
    def send(requests):
        answer = {"choices": [{"message": {"content": "Paris"}}]}
        bodies = (description if request["path"] == "/openapi.json" else answer for request in requests)
        return [{"status": 200, "body": json.dumps(body)} for body in bodies]

    return run_team_check(check, "m", send)


@pytest.mark.parametrize(
    ("keys", "description", "place"),
    [
        ("request.guided_json = {}", DESCRIPTION, "guided_json"),
        (
            'request.tools = [{ function.nane = "a" }]',
            DESCRIPTION,
            r"tools\[0].function.nane. Did you mean 'name'",
        ),
        ("request.do_sample = true", {"detail": "Not Found"}, "do_sample"),
    ],
)
def test_a_key_that_this_server_ignores_is_the_users_mistake(tmp_path, keys, description, place):
    with pytest.raises(UsageError, match=f"This server ignores request.{place}"):
        served(written(tmp_path, f'contains = "Paris"\n{keys}'), description)


@pytest.mark.parametrize(
    "keys",
    [
        "request.top_a = 1",
        "request.chat_template_kwargs.any = 1",
        'request.tenant = 1\nextra_keys = ["tenant"]',
    ],
)
def test_a_key_that_this_server_reads_passes(tmp_path, keys):
    assert served(written(tmp_path, f'contains = "Paris"\n{keys}')).status == "passed"


@pytest.mark.parametrize(
    ("keys", "status"),
    [
        ({"contains": ["Paris"]}, "passed"),
        ({"matches": "Berlin|"}, "skipped"),
        ({"contains": ["Paris"], "request": {"guided_json": {}}}, "skipped"),
        ({"contains": ["Rome"], "request": {"max_token": 1}}, "failed"),
    ],
)
def test_an_older_image_opens_and_its_flawed_check_is_no_pass(keys, status):
    smoke = {"model": "m", "checks": [{"name": "a", "prompt": "b", **keys}]}
    document = {"format": 1, "device": "team", "spec": {"serve": {}, "smoke": smoke}}
    (check,) = Manifest.model_validate_json(json.dumps(document)).spec.smoke.checks
    assert served(check).status == status


def test_a_check_that_a_new_image_carries_is_held_to_its_server(images):
    check = '{ name = "a", prompt = "b", contains = "Paris", request.top_k = 1 }'
    images.add("team", f'extends = "cpu"\nsmoke.checks = [{check}]')
    (carried,) = Manifest.model_validate(Kiln(images).plan("team").inputs.document).spec.smoke.checks
    with pytest.raises(UsageError, match=r"ignores request\.top_k"):
        served(carried)
