"""The manual agrees with the code, and every reference to a page leads somewhere."""

import json
import re
import shlex
from collections import Counter
from functools import cache
from urllib.parse import unquote, urlsplit

import jsonschema
import pytest
import tomlkit
from markdown_it import MarkdownIt
from pydantic import BaseModel

from scripts import draw_pictures
from scripts.generate_docs import CHECKOUT, REGIONS, DocsError, key_tables, with_region
from support.manual import blocks_of
from vllm_kiln import Kiln
from vllm_kiln.cli.parser import parse_arguments

PAGES = sorted(page for glob in ("*.md", "docs/**/*.md", "tests/**/*.md") for page in CHECKOUT.glob(glob))
SOURCE_FOLDERS = (
    ".ci",
    ".github",
    "benchmarks",
    "examples",
    "images",
    "plugin",
    "scripts",
    "templates",
    "vllm_kiln",
)
PAGE_NAME = re.compile(r"(?<![\w/])docs/[\w/-]+\.md(?:#[\w-]+)?")


@cache
def tokens_of(page):
    return MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))


def links_in(page):
    inline = (child for token in tokens_of(page) for child in token.children or ())
    targets = (token.attrGet("href") or token.attrGet("src") for token in inline)
    return [unquote(target) for target in targets if target and not urlsplit(target).scheme]


def anchors_in(page):
    """As GitHub makes them from the headings."""
    tokens, seen = tokens_of(page), Counter()
    for place, token in enumerate(tokens):
        if token.type == "heading_open":
            title = "".join(child.content for child in tokens[place + 1].children)
            slug = re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-")
            yield f"{slug}-{seen[slug]}" if seen[slug] else slug
            seen[slug] += 1


def resolves(link, page):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors_in(target))


@pytest.mark.usefixtures("apart_from_this_machine")
@pytest.mark.parametrize("name", REGIONS)
def test_generated_table_is_up_to_date(name):
    file, generate = REGIONS[name]
    page = (CHECKOUT / file).read_text(encoding="utf-8")
    assert page == with_region(page, name, generate()), "Run `python -m scripts.generate_docs`."


def test_a_key_without_a_description_is_refused():
    class Cooling(BaseModel):
        """Fans."""

        fans: bool = False
        """Whether there are any."""
        quiet: bool = False

    with pytest.raises(DocsError, match="The key quiet needs a docstring"):
        key_tables(Cooling)


def test_a_page_that_lost_its_markers_is_refused():
    with pytest.raises(DocsError, match="generated: keys"):
        with_region("# Keys\n\n<!-- end generated -->\n", "keys", "table")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(CHECKOUT)))
def test_links_resolve(page):
    assert [link for link in links_in(page) if not resolves(link, page)] == []


def test_a_missing_page_or_heading_is_noticed(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "# The `[base]` table\n\n[a](#the-base-table) [b](page.md#gone) [c](gone.md) `[d](code.md)`\n"
    )
    assert [link for link in links_in(page) if not resolves(link, page)] == ["page.md#gone", "gone.md"]


def test_the_readme_lists_every_page():
    readme = CHECKOUT / "README.md"
    listed = {CHECKOUT / link.partition("#")[0] for link in links_in(readme)}
    assert set(CHECKOUT.glob("docs/**/*.md")) - listed == set()


def test_pages_that_the_source_names_exist():
    files = (path for folder in SOURCE_FOLDERS for path in (CHECKOUT / folder).rglob("*") if path.is_file())
    named = {
        (str(file.relative_to(CHECKOUT)), name)
        for file in files
        # The example's prepare.py unpacks vLLM's own tree, which names vLLM's own pages.
        if not {"__pycache__", "vllm"} & set(file.relative_to(CHECKOUT).parts)
        for name in PAGE_NAME.findall(file.read_text(encoding="utf-8", errors="replace"))
    }
    assert named
    assert sorted(entry for entry in named if not resolves(entry[1], CHECKOUT / "README.md")) == []


def blocks_in(language):
    return [block for page in PAGES for block in blocks_of(page) if block.language == language]


def test_every_command_in_the_manual_has_the_flags_that_it_shows():
    lines = [line for block in blocks_in("sh") for line in block.text.replace("\\\n", " ").splitlines()]
    commands = [
        found[1] for line in lines if (found := re.match(r"(?:\S*vllm-kiln|python build\.py) ([^>]*)", line))
    ]
    assert len(commands) > 50
    for command in commands:
        parse_arguments(shlex.split(command, comments=True), "vllm-kiln")


def test_every_device_file_in_the_manual_has_keys_that_exist():
    schema = Kiln().schema()
    other_files = ("# In kiln.toml", "# checks.toml")
    devices = [block.text for block in blocks_in("toml") if not block.text.startswith(other_files)]
    assert len(devices) > 20
    for text in devices:
        as_json = json.loads(json.dumps(tomlkit.parse(text).unwrap(), default=str))
        jsonschema.validate(as_json, schema)


def test_every_message_that_troubleshooting_quotes_is_in_the_source():
    page = (CHECKOUT / "docs/guides/troubleshooting.md").read_text(encoding="utf-8")
    files = (file for folder in ("vllm_kiln", "plugin") for file in (CHECKOUT / folder).rglob("*.py"))
    source = "".join(file.read_text(encoding="utf-8") for file in files)
    quoted = re.findall(r"(?m)^\| `([^`]+)`", page)
    assert quoted
    assert [message for message in quoted if message not in source] == []


def test_the_list_of_variables_has_all_that_the_manual_names():
    listed = (
        (CHECKOUT / "docs/reference/settings.md").read_text(encoding="utf-8").partition("## Variables")[2]
    )
    manual = "".join(page.read_text(encoding="utf-8") for page in CHECKOUT.glob("docs/**/*.md"))
    assert set(re.findall(r"KILN_[A-Z_]+", manual)) == set(re.findall(r"KILN_[A-Z_]+", listed))


@pytest.mark.parametrize("name", draw_pictures.DRAWINGS)
def test_picture_is_up_to_date(name, tmp_path):
    """Only its words are compared, because another version of matplotlib may place them differently."""
    draw_pictures.save(draw_pictures.DRAWINGS[name](), tmp_path / name)

    def words_in(folder):
        return re.findall(r"<!-- (.*) -->", (folder / name).read_text(encoding="utf-8"))

    assert words_in(tmp_path)
    assert words_in(draw_pictures.PICTURES) == words_in(tmp_path), "Run `python -m scripts.draw_pictures`."
