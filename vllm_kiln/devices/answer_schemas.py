"""Find the mistakes that make a JSON schema accept too much. JSON Schema itself ignores any unknown keyword."""

import re
import string
from collections.abc import Iterator
from typing import Any

from jsonschema import SchemaError, validators
from referencing import Registry
from referencing.exceptions import Unresolvable
from referencing.jsonschema import DRAFT202012, specification_with

from vllm_kiln.errors import suggestion

# These describe a value, name a part of the schema, or are read together with another keyword.
_OTHER_KEYWORDS = frozenset(
    {
        *(
            "$anchor",
            "$comment",
            "$defs",
            "$dynamicAnchor",
            "$id",
            "$recursiveAnchor",
            "$schema",
            "definitions",
        ),
        *("default", "deprecated", "description", "examples", "readOnly", "title", "writeOnly"),
        *("contentEncoding", "contentMediaType", "contentSchema"),
        *("else", "exclusiveMaximum", "exclusiveMinimum", "maxContains", "minContains", "required", "then"),
        *("discriminator", "example", "nullable"),  # OpenAPI's, which pydantic and other generators write.
    }
)
_ALL_TYPES = {"array", "boolean", "null", "number", "object", "string"}
_LOWER_LIMITS = ("minItems", "minLength", "minProperties", "required", "uniqueItems", "dependentRequired")
_TABLES_OF_SCHEMAS = ("dependentSchemas", "patternProperties", "properties")
_SCHEMAS_OF_PARTS = (
    *("additionalItems", "additionalProperties", "allOf", "items", "prefixItems", "propertyNames"),
    *("unevaluatedItems", "unevaluatedProperties"),
)
# A pattern that is found in all of these is taken to match any text.
_UNLIKE_TEXTS = ("", "a", string.printable + "\u4e2d")


def invalidity(schema: dict[str, Any]) -> str:
    """Why this is not a JSON schema at all, or nothing."""
    try:
        validators.validator_for(schema).check_schema(schema)
    except SchemaError as error:
        return f"is not a JSON schema: {error.message}."
    return ""


def unknown_keywords(schema: dict[str, Any]) -> Iterator[str]:
    """A sentence for each keyword, at any depth, that the valid schema's draft does not have."""
    known = _OTHER_KEYWORDS | validators.validator_for(schema).VALIDATORS.keys()
    draft = specification_with(schema.get("$schema", ""), default=DRAFT202012)
    pending: list[Any] = [schema]
    while pending:
        part = pending.pop()
        if not isinstance(part, dict):
            continue
        for keyword in part:
            if keyword not in known and not keyword.startswith("x-"):
                hint = suggestion(keyword, known) or " A property's name belongs under `properties`."
                yield f"{keyword!r} is not a keyword of JSON Schema, so it would be ignored.{hint}"
        pending += draft.subresources_of(part)


def accepts_everything(schema: dict[str, Any]) -> bool:
    return not _Reader(schema).limits(schema)


class _Reader:
    """Reads which parts of one valid schema can reject a value. In doubt, a part can."""

    def __init__(self, schema: dict[str, Any]) -> None:
        draft = specification_with(schema.get("$schema", ""), default=DRAFT202012)
        self._resolver = Registry[Any]().resolver_with_root(draft.create_resource(schema))
        self._asserting = validators.validator_for(schema).VALIDATORS.keys() - {"format"}
        self._open_references: list[str] = []

    def limits(self, part: Any) -> bool:
        if isinstance(part, list):
            return any(map(self.limits, part))
        if not isinstance(part, dict):
            return part is False
        return any(self._keyword_limits(keyword, part) for keyword in part.keys() & self._asserting)

    def _keyword_limits(self, keyword: str, part: dict[str, Any]) -> bool:
        value = part[keyword]
        if keyword in _LOWER_LIMITS:
            return bool(value)
        if keyword in _TABLES_OF_SCHEMAS:
            return self.limits(list(value.values()))
        if keyword in _SCHEMAS_OF_PARTS:
            return self.limits(value)
        match keyword:
            case "type":
                return isinstance(value, str) or not _ALL_TYPES.issubset(map(str, value))
            case "pattern":
                return not all(re.search(value, text) for text in _UNLIKE_TEXTS)
            case "anyOf":
                return all(map(self.limits, value))
            case "oneOf":
                return len(value) > 1 or self.limits(value)
            case "not":
                return value is not False
            case "if":
                return self.limits([part.get("then"), part.get("else")])
            case "$ref":
                return self._reference_limits(value)
        return True

    def _reference_limits(self, reference: str) -> bool:
        if reference in self._open_references:
            return False
        try:
            target = self._resolver.lookup(reference).contents
        except Unresolvable:
            return True  # The check fails on it.
        self._open_references.append(reference)
        limits = self.limits(target)
        self._open_references.pop()
        return limits
