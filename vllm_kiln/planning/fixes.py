"""The vulnerabilities that a patch says it fixes."""

import re

_LINE = re.compile(r"(?im)^#? *(?:Fixes|CVE):(.*(?:\n[ \t].*)*)")
_ID = re.compile(r"(?i)(?:CVE|PYSEC)-\d+-\d+|GHSA(?:-[a-z0-9]+)+")


def fixes_lines(patch: str) -> list[str]:
    """The value of each `Fixes:` or `CVE:` line above the diff."""
    above_the_diff = re.split(r"(?m)^(?:diff |--- )", patch)[0]
    return _LINE.findall(above_the_diff)


def declared_fixes(patch: str) -> list[str]:
    """Only a plain list of ids counts, because a sentence may say that an id is not fixed."""
    fixes: set[str] = set()
    for line in fixes_lines(patch):
        words = line.replace(",", " ").split()
        if all(_ID.fullmatch(word) for word in words):
            fixes.update(words)
    return sorted(fixes)
