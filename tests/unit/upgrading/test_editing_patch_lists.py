import pytest

from vllm_kiln.upgrading.editing import with_entry, without_patch

TOP = '# Has "a.patch", too.\nextends = "cpu"\n'
STEPS = '\n[[steps]]\npackage = "a"\n\n[env]\nA = "a.patch"\n\n[[steps]]\npackage = "b"\n'
SAVED_AS = [("", "\n", "utf-8"), ("\ufeff", "\r\n", "utf-8"), ("\ufeff", "\r\n", "utf-16-le")]


def saved(text, mark, ending, encoding):
    return (mark + TOP + text).replace("\n", ending).encode(encoding)


@pytest.mark.parametrize("form", SAVED_AS)
@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("", '\n[vllm]\npatches = ["n.patch"]\n'),
        (
            '[vllm]  # Why.\nversion = "1"\n\n[env]\n',
            '[vllm]  # Why.\nversion = "1"\npatches = ["n.patch"]\n\n[env]\n',
        ),
        ("vllm.patches = []  # None.\n", 'vllm.patches = ["n.patch"]  # None.\n'),
        ("vllm = { patches = ['a.patch'] }\n", "vllm = { patches = ['a.patch', \"n.patch\"] }\n"),
        (
            '[vllm]\npatches = [\n  "a.patch",  # Why.\n]\n',
            '[vllm]\npatches = [\n  "a.patch",  # Why.\n  "n.patch",\n]\n',
        ),
        (
            '[vllm]\npatches = [\n  "a.patch"  # Why.\n]\n',
            '[vllm]\npatches = [\n  "a.patch",  # Why.\n  "n.patch"\n]\n',
        ),
        ('vllm.patches = ["a.patch"]\n' + STEPS, 'vllm.patches = ["a.patch", "n.patch"]\n' + STEPS),
    ],
)
def test_an_entry_is_added_and_nothing_else_moves(before, after, form):
    assert with_entry(saved(before, *form), "patches", "n.patch", "f") == saved(after, *form)


@pytest.mark.parametrize("form", SAVED_AS)
@pytest.mark.parametrize(
    ("before", "after"),
    [
        ('["a.patch"]  # Why.', "[]  # Why."),
        ('["a.patch", "a.py"]', '["a.py"]'),
        ("['b.patch', './fixes/a.diff']", "['b.patch']"),
        ('["a.patch", "b.patch", "a.patch"]', '["b.patch"]'),
        ('[\n  "a.patch",\n  "b.patch",\n]', '[\n  "b.patch",\n]'),
        (
            '[\n  # Above.\n  "a.patch",  # Beside.\n  "b.patch",\n]',
            '[\n  # Above.\n  # Beside.\n  "b.patch",\n]',
        ),
        ('[\n  "b.patch",  # Why.\n  "a.patch"\n]', '[\n  "b.patch",  # Why.\n]'),
    ],
)
def test_an_entry_is_removed_and_every_comment_stays(before, after, form):
    content = saved(f"vllm.patches = {before}\n{STEPS}", *form)
    assert without_patch(content, "a", "f") == saved(f"vllm.patches = {after}\n{STEPS}", *form)
