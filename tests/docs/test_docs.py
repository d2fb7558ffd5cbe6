"""The manual agrees with the code, and every reference to a page leads somewhere."""

import re
from collections import Counter
from functools import cache
from urllib.parse import unquote, urlsplit

import pytest
from markdown_it import MarkdownIt
from pydantic import BaseModel

from scripts.generate_docs import CHECKOUT, REGIONS, DocsError, key_tables, with_region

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
