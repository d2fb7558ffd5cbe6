import pytest

from vllm_kiln.upgrading.commit_key import with_vllm

COMMIT = "1a2b3c4d" * 5
FORMS = [
    '# The version is ours, and so is the commit.\n[vllm]\n{key} = "{value}"  # Why.\npatches = []\n',
    "description = 'version'\r\nvllm.{key} = '{value}'\r\nvllm.local_version = 'x'\r\n",
    'vllm = {{ local_version = "x", {key} = "{value}" }}  # Kept.\n',
    '\ufeff["vllm"]\n"{key}" = "{value}"',
]


def written(form, key, value):
    return form.format(key=key, value=value).encode()


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("key", "value"), [("version", "0.1"), ("commit", "0000000")])
def test_the_commit_takes_the_line(form, key, value):
    assert with_vllm(written(form, key, value), "0.2.dev1", COMMIT, "d") == written(form, "commit", COMMIT)


@pytest.mark.parametrize("form", FORMS)
def test_a_release_takes_the_line_back(form):
    assert with_vllm(written(form, "commit", COMMIT), "0.2", "", "d") == written(form, "version", "0.2")


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ('extends = "cuda"\n', 'extends = "cuda"\n\n[vllm]\ncommit = "NEW"\n'),
        ('[vllm]\nversion = "0.1"\ncommit = "0000000"\n', '[vllm]\ncommit = "NEW"\n'),
        ('vllm.commit = "0000000"  # Why.\nvllm.version = "0.1"\n', '# Why.\nvllm.commit = "NEW"\n'),
        ('vllm = { commit = "0000000", version = "0.1" }\n', 'vllm = { commit = "NEW" }\n'),
    ],
)
def test_a_file_with_neither_key_or_both_ends_with_one(before, after):
    assert with_vllm(before.encode(), "0.2.dev1", COMMIT, "d").decode() == after.replace("NEW", COMMIT)
