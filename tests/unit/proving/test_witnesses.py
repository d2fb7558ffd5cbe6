"""The witnesses from outside the image: the known answers, and the model's tokenizer.json."""

from dataclasses import replace

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from support.make_known_answers import greedy_questions
from vllm_kiln.devices.schema import Smoke
from vllm_kiln.proving.known_answers import judge_known_answers, known_answers
from vllm_kiln.proving.prompts import check_prompts, read_tokenizer
from vllm_kiln.proving.questions import CHAT, QUESTIONS, BadReplyError, Reply, Step

WATER = QUESTIONS["concurrency"][0]
NEAR_TIE = 4  # The position in WATER's answer at which two tokens differ by 0.05.


def right_reply(question=CHAT):
    known = known_answers().answer_to(question.prompt, chat=question.chat)
    rows = [dict(list(row.items())[:5]) for row in known.logprobs]
    return Reply(question, known.text, tuple(map(Step, known.tokens, rows)), len(known.prompt_ids))


def with_second_best(reply, position):
    """From there on, the answer is one that nothing is known about."""
    step = reply.steps[position]
    steps = (*reply.steps[:position], Step(list(step.logprobs)[1], step.logprobs), Step(0, {0: -0.5}))
    return replace(reply, steps=steps, text="Something else")


def shifted(reply, amount):
    rows = [{token: value - amount for token, value in step.logprobs.items()} for step in reply.steps]
    return replace(
        reply, steps=tuple(Step(step.token, row) for step, row in zip(reply.steps, rows, strict=True))
    )


def judge(reply, dtype="float32", *, has_own_template=False):
    return judge_known_answers([reply], dtype, has_own_template=has_own_template)


def test_the_answers_are_of_the_default_model():
    assert known_answers().pinned_name == Smoke().model


def test_every_greedy_question_has_a_known_answer():
    stored = [(known.prompt, known.chat) for known in known_answers().answers]
    assert stored == [(question.prompt, question.chat) for question in greedy_questions()]


@pytest.mark.parametrize(
    ("reply", "dtype"),
    [
        (right_reply(), "float32"),
        (shifted(right_reply(), 0.05), "bfloat16"),
        (with_second_best(right_reply(WATER), NEAR_TIE), "bfloat16"),
    ],
    ids=["exact", "rounding", "near tie"],
)
def test_right_answers_pass(reply, dtype):
    assert judge(reply, dtype).status == "passed"


@pytest.mark.parametrize(
    ("reply", "dtype", "reason"),
    [
        (shifted(right_reply(), 0.003), "float32", "by 0.0030 on average"),
        (shifted(right_reply(), 0.025), "float16", "by 0.0250 on average"),
        (with_second_best(right_reply(WATER), NEAR_TIE), "float32", "token 5 is less likely"),
        (
            with_second_best(right_reply(), 0),
            "bfloat16",
            "where 'The capital of France is Paris.' is expected",
        ),
        (replace(right_reply(), steps=(Step(7, {7: -0.1}),)), "bfloat16", "token 1 is less likely"),
        (replace(right_reply(), steps=right_reply().steps[:3]), "bfloat16", "stops after 3"),
        (replace(right_reply(), text="ThecapitalofFranceisParis."), "bfloat16", "the text is not"),
        (replace(right_reply(), prompt_tokens=30), "bfloat16", "read 30 prompt tokens"),
    ],
)
def test_wrong_answers_fail(reply, dtype, reason):
    check = judge(reply, dtype)
    assert check.status == "failed"
    assert reason in check.detail


def test_with_nothing_to_compare_there_is_no_pass():
    assert judge(right_reply(), has_own_template=True).status == "failed"


@pytest.fixture
def tokenizer():
    """It has a token for each byte."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    made = Tokenizer(models.BPE({letter: number for number, letter in enumerate(alphabet)}, []))
    made.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    made.decoder = decoders.ByteLevel()
    made.enable_truncation(4)  # Some files say so, and vLLM takes no notice.
    return read_tokenizer(made.to_str().encode())


class Tokenizing:
    def __init__(self, tokenizer, spoil=str, template="User: {}"):
        self.tokenizer = tokenizer
        self.spoil = spoil
        self.template = template

    def field_of(self, path, request, key):
        if path == "/detokenize":
            return self.tokenizer.decode(request["tokens"])
        text = request.get("prompt") or self.template.format(request["messages"][0]["content"])
        return self.tokenizer.encode(self.spoil(text)).ids


def test_a_server_that_reads_prompts_as_written_passes(tokenizer):
    assert check_prompts(Tokenizing(tokenizer), tokenizer, chats=True, known=None).status == "passed"


@pytest.mark.parametrize(
    ("fault", "has_file", "reason"),
    [
        ({"spoil": lambda text: text[::-1]}, False, "decoded to 'noon erofeb"),
        ({"spoil": lambda text: text.replace(" ", "")}, False, "decoded to 'sevenblueships"),
        ({"spoil": lambda text: text.replace("ë", "e")}, True, "tokenizer.json gives"),
        ({"template": "User: "}, True, "the model was given 'User: '"),
        ({"template": "User: "}, False, "the model was given 'User: '"),
    ],
)
def test_a_server_that_changes_a_prompt_fails(tokenizer, fault, has_file, reason):
    check = check_prompts(
        Tokenizing(tokenizer, **fault), tokenizer if has_file else None, chats=True, known=None
    )
    assert check.status == "failed"
    assert reason in check.detail


def test_the_pinned_models_chat_must_have_the_known_ids(tokenizer):
    known = known_answers().answer_to(CHAT.prompt, chat=True)
    assert (
        "rendered wrongly" in check_prompts(Tokenizing(tokenizer), tokenizer, chats=True, known=known).detail
    )


def test_a_damaged_tokenizer_file_is_named():
    with pytest.raises(BadReplyError, match=r"tokenizer\.json cannot be read"):
        read_tokenizer(b"{}")
