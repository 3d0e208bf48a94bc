"""The README and docs/, as Markdown tokens."""

import functools

from markdown_it import MarkdownIt

from tests.conftest import ROOT

PAGES = ["README.md", *sorted(f"docs/{path.name}" for path in (ROOT / "docs").glob("*.md"))]


@functools.cache
def tokens(page):
    return MarkdownIt().enable("table").parse((ROOT / page).read_text(encoding="utf-8"))


def inline(page, *kinds):
    """The spans of those kinds in its prose and tables."""
    return [span for token in tokens(page) for span in token.children or () if span.type in kinds]


def table_rows(page, heading):
    """The body of the tables under a heading: for each cell, its spans of code."""
    rows, section, previous = [], None, None
    for token in tokens(page):
        if previous == "heading_open":
            section = token.content
        elif section == heading and token.type == "td_open" and previous == "tr_open":
            rows.append([])
        elif section == heading and previous == "td_open":
            rows[-1].append([span.content for span in token.children if span.type == "code_inline"])
        previous = token.type
    return rows
