"""The one rule for what is a secret. A name may be a variable, a flag, a JSON key or a URL's parameter.

The tool's bootstrap imports the secret_* modules, so they use only the standard library.
"""

from __future__ import annotations

import re
from enum import Enum
from functools import lru_cache
from itertools import pairwise


def _set_of(words: str) -> frozenset[str]:
    return frozenset(words.split())


_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
# Some names have no separator, such as PGPASSWORD.
_SECRET_WORD = re.compile(
    r".*(password|passwd|passphrase|secret|credential)s?|authorization|bearer|sshpass"
    r"|.*(api|access|secret|private|license|account)keys?|.*(api|auth|access|session)token"
)
_SECRET_LAST_WORDS = _set_of("pat pwd pass pw creds cookie jwt")
# A name that ends in one of these says something about a secret, and is not the secret itself.
_DESCRIPTIONS = _set_of(
    "file files path paths dir directory folder name names id ids url uri endpoint host port region type kind "
    "mode method provider backend store manager helper command cmd stdin env var variable ref arn header "
    "field prefix length len size count limit ttl timeout seconds days expiry expires lifetime version "
    "format policy enabled disabled required prompt user username scope audience"
)
# Before KEY or TOKEN, these make it a credential.
_OWNERS = _set_of(
    "api access secret private auth bearer session refresh license licence account master admin app client "
    "service encryption signing storage subscription deploy ssh hf hub huggingface github gh gitlab git "
    "aws azure openai anthropic wandb ngc vault registry security"
)
_PUBLIC_KEYS = _set_of("public pub gpg cache idempotency")
# With one of these, a key names an entry of a table, or a key's file.
_OTHER_KEYS = _set_of(
    "sort primary foreign partition routing group lookup hash index config label object topology taint "
    "prompt input output text content data column metadata model sign verify"
)
_COMPILER_PASSES = _set_of("custom pre post fusion forward backward first second single multi")
_SPECIAL_TOKENS = _set_of("bos eos eot pad unk sep cls mask start stop end think image audio video per")

_SWITCHES = _set_of("true false yes no on off none null 0 1")
_PLACEHOLDER = re.compile(r"(\w+ )?\$([A-Z\d_]+|[a-z_]+|[{(].*)|\{\{.*|\*+|\.\.\.", re.DOTALL)
_PATH = re.compile(r"(~|\.{0,2})/[\w./@-]*")
_KEY_FILE = re.compile(r"[\w./-]+\.(key|pem|pub|crt|json)")
_SPECIAL_TOKEN_TEXT = re.compile(r"<.*>|\[.*\]|\W+|-?\d{1,6}")
_RANDOM = re.compile(r"[^\W_]{20}|[^\W_]{4}\d[^\W\d_][^\W_]{4}")


class Kind(Enum):
    ORDINARY = "never contains a secret"
    CREDENTIAL = "contains a secret"
    LIKELY = "contains a secret, unless the value is a URL, a small number or one of a model's tokens"
    UNLIKELY = "contains a secret only if the value looks random"


@lru_cache(maxsize=4096)
def kind_of(name: str) -> Kind:
    words = [word.lower() for word in _WORD.findall(name)]
    if not words or words[-1] in _DESCRIPTIONS:
        return Kind.ORDINARY
    if words == ["not", "secret"]:  # The device file's key of that name lists names, and errors quote it.
        return Kind.ORDINARY
    if any(_SECRET_WORD.fullmatch(word) for word in words):
        return Kind.CREDENTIAL
    for before, word in pairwise(words):
        if before in _OWNERS and word in ("key", "keys", "token"):
            return Kind.CREDENTIAL
    return _kind_by_last_word(words[-1], frozenset(words[:-1]))


def _kind_by_last_word(last: str, others: frozenset[str]) -> Kind:
    if last == "pwd" and not others:  # The shell's working directory.
        return Kind.ORDINARY
    if last == "pass" and others & _COMPILER_PASSES:
        return Kind.ORDINARY
    if last in _SECRET_LAST_WORDS:
        return Kind.CREDENTIAL
    if last.endswith("token"):
        return Kind.UNLIKELY if others & _SPECIAL_TOKENS else Kind.LIKELY
    if last in ("key", "auth") and not others & _PUBLIC_KEYS:
        return Kind.UNLIKELY if not others or others & _OTHER_KEYS else Kind.LIKELY
    if last in ("sig", "signature"):
        return Kind.UNLIKELY
    return Kind.ORDINARY


def is_secret(name: str, value: str) -> bool:
    kind = kind_of(name)
    if kind is Kind.ORDINARY or not value.strip():
        return False
    if value.lower() in _SWITCHES or _PLACEHOLDER.fullmatch(value):
        return False
    if _is_path(value):
        return False
    if kind is Kind.CREDENTIAL:
        return True
    if "://" in value:  # A URL's own login and parameters are judged apart.
        return False
    if _RANDOM.search(value):
        return True
    return kind is Kind.LIKELY and not _SPECIAL_TOKEN_TEXT.fullmatch(value)


def _is_path(value: str) -> bool:
    """Base64 can start with a slash too, but it has no dot, and mixes capitals with small letters."""
    if _KEY_FILE.fullmatch(value):
        return True
    if not _PATH.fullmatch(value):
        return False
    return "." in value or value.islower() or not _RANDOM.search(value)


def is_same_name(one: str, other: str) -> bool:
    """`--cache-key`, `cache_key` and `CACHE_KEY` are one name."""
    return re.sub(r"[\W_]", "", one).lower() == re.sub(r"[\W_]", "", other).lower()
