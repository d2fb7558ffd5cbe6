import json

import pytest

from vllm_kiln import UsageError
from vllm_kiln.comparing.prompts import read_prompts

MESSAGES = [{"role": "user", "content": "Grüße\u2028你好"}]


def line(name="a", url="/v1/chat/completions", **body):
    entry = {"custom_id": name, "method": "POST", "url": url, "body": body or {"messages": MESSAGES}}
    return json.dumps(entry, ensure_ascii=False)


@pytest.fixture
def read(tmp_path):
    def read_lines(*lines, encoding="utf-8", end="\n"):
        (path := tmp_path / "prompts.jsonl").write_bytes(end.join(lines).encode(encoding))
        return read_prompts(path)

    return read_lines


@pytest.mark.parametrize(("encoding", "end"), [("utf-8-sig", "\r\n"), ("utf-16", "\r\n\r\n")])
def test_a_file_from_windows_is_the_same_set(read, encoding, end):
    assert read(line(), line("b"), encoding=encoding, end=end) == read(line(), line("b"))


def test_the_comparison_chooses_the_model_and_the_sampling(read):
    given = line(
        messages=MESSAGES, model="gpt", temperature=1.2, n=4, stream=True, max_tokens=9000, stop=["."]
    )
    body = read(given).prompts[0].request("served")["body"]
    assert body["model"] == "served"
    assert body["temperature"] == 0
    assert body["max_tokens"] == 512
    assert body["stop"] == ["."]
    assert not body.keys() & {"n", "stream"}


def test_requests_that_meet_a_parser_are_streamed_too(read):
    prompts = read(line(), line("b"), line("c", messages=MESSAGES, tools=[{}])).prompts
    assert [prompt.is_also_streamed for prompt in prompts] == [True, False, True]


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ([], "has 0 lines"),
        ([line(str(number)) for number in range(501)], "1 to 500 requests"),
        ([line(), "What is this?"], "line 2: it is not one whole JSON object"),
        (["[" * 100_000], "not one whole JSON object"),
        (['{"messages": []}'], 'no "body"'),
        ([line(), line()], "custom_id 'a' too"),
        ([line(url="/v1/embeddings", input="x")], 'its "url" must be'),
        ([line(url="/v1/completions", prompt=["a", "b"])], "needs one text"),
        ([line(messages="Hi")], 'needs a list of "messages"'),
        ([line(messages=MESSAGES, max_tokens="9")], "max_tokens must be"),
        ([line(url="/v1/completions", prompt="x" * 200_001)], "larger than 200 kB"),
    ],
)
def test_a_bad_file_is_refused_with_its_line(read, lines, message):
    with pytest.raises(UsageError, match=message):
        read(*lines)
