"""Check that the server reads a prompt as it was written. That needs no stored answer, so it works for any model."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from vllm_kiln.evidence.records import Check, failed, passed
from vllm_kiln.proving.known_answers import KnownAnswer
from vllm_kiln.proving.questions import CHAT, BadReplyError
from vllm_kiln.proving.server import Server

if TYPE_CHECKING:
    from tokenizers import Tokenizer

CHECK = "prompts"
# Some tokenizers drop capitals, accents or the place of a comma by design. Every one keeps these words.
_PLAIN_TEXT = "seven blue ships left the harbour before noon"
_VARIED_TEXT = "In 2048, Zoë's ship (No. 7) sailed 1,250.5 km.\nShe wrote: 你好, def sail(x_1): return x_1**2"


def read_tokenizer(content: bytes | None) -> "Tokenizer | None":
    """It runs on this machine, so nothing in the image can change how it reads the file."""
    from tokenizers import Tokenizer

    if content is None:
        return None
    try:
        tokenizer = Tokenizer.from_buffer(content)
    except ValueError as error:
        raise BadReplyError(
            f"the model's tokenizer.json cannot be read: {error}", inconclusive=True
        ) from None
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def check_prompts(
    server: Server,
    tokenizer: "Tokenizer | None",
    *,
    chats: bool,
    known: KnownAnswer | None,
    chat_ids: list[int] | None = None,
) -> Check:
    """`known` is the stored answer to the chat's question, where the model and the template are the pinned ones.

    `chat_ids` are those of that question, where another route than /tokenize gave them.
    """
    problems = list(_text_problems(server, tokenizer))
    shown = ["a prompt decodes back"]
    if chats:
        messages = [{"role": "user", "content": CHAT.prompt}]
        ids = chat_ids or _encode(server, messages=messages, add_generation_prompt=True)
        problems += _chat_problems(server, tokenizer, ids, known)
        shown.append("a chat contains the user's words")
    if problems:
        return failed(CHECK, "; ".join(problems))
    shown.append(
        "the ids agree with tokenizer.json" if tokenizer else "no tokenizer.json was there to compare"
    )
    return passed(CHECK, ", ".join(shown))


def _text_problems(server: Server, tokenizer: "Tokenizer | None") -> Iterator[str]:
    decoded = _decode(server, _encode(server, prompt=_PLAIN_TEXT, add_special_tokens=False))
    if decoded.casefold().split() != _PLAIN_TEXT.split():
        yield f"{_PLAIN_TEXT!r} is encoded and decoded to {decoded!r}"
    if tokenizer is None:
        return
    ids = _encode(server, prompt=_VARIED_TEXT, add_special_tokens=False)
    expected = tokenizer.encode(_VARIED_TEXT, add_special_tokens=False).ids
    if ids != expected:
        yield (
            f"the server reads {_VARIED_TEXT!r} as {len(ids)} tokens that mean {tokenizer.decode(ids)!r}, "
            f"and tokenizer.json gives {len(expected)} other ones"
        )


def _chat_problems(
    server: Server, tokenizer: "Tokenizer | None", ids: list[int], known: KnownAnswer | None
) -> Iterator[str]:
    rendered = tokenizer.decode(ids, skip_special_tokens=False) if tokenizer else _decode(server, ids)
    if CHAT.prompt.casefold().removesuffix("?") not in rendered.casefold():
        yield f"the user asked {CHAT.prompt!r}, but the model was given {rendered[-300:]!r}"
    elif known and ids != known.prompt_ids:
        yield f"the model's own chat template was rendered wrongly, as {rendered[-300:]!r}"


def _encode(server: Server, **request: Any) -> list[int]:
    return list(server.field_of("/tokenize", request, "tokens"))


def _decode(server: Server, ids: list[int]) -> str:
    return str(server.field_of("/detokenize", {"tokens": ids}, "prompt"))
