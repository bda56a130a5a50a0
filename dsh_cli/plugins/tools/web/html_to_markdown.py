"""Converts HTML on stdin to Markdown on stdout. It runs as a subprocess, so it can be killed and its RAM is freed.

The page's main element is converted in full, because extractors that detect boilerplate heuristically drop whole
sections of documentation.
"""

import contextlib
import re
import resource
import sys
import warnings
from urllib.parse import urljoin

from bs4 import BeautifulSoup, Tag
from markdownify import MarkdownConverter

MAX_ADDRESS_SPACE_BYTES = 1_000_000_000
_NON_CONTENT_SELECTOR = "head, script, style, template, noscript, svg, nav, [role=navigation], a.headerlink"


def convert_html_to_markdown(html: bytes, url: str, charset: str | None) -> str:
    """Return the main content of `html` as Markdown, with its links resolved against `url`."""
    page = BeautifulSoup(html, "html.parser", from_encoding=charset)
    for element in page.select(_NON_CONTENT_SELECTOR):
        element.extract()
    main_elements = page.select("main, [role=main]")
    root = main_elements[0] if len(main_elements) == 1 else page
    for link in root.select("a[href]"):
        with contextlib.suppress(ValueError):
            link["href"] = urljoin(url, str(link["href"]))
    for image in root.select("img"):
        image.replace_with(f"[image: {image['alt']}]" if image.get("alt") else "")
    _flatten_layout_tables(root)
    converter = MarkdownConverter(heading_style="ATX", bullets="-", escape_asterisks=False, escape_underscores=False)
    try:
        return re.sub(r"\n{3,}", "\n\n", converter.convert_soup(root))
    except RecursionError:
        return root.get_text()


def _flatten_layout_tables(root: Tag) -> None:
    """Turn each table that contains a table or a code block into divs, because a Markdown cell has only one line."""
    layout_table_ids = {id(element.find_parent("table")) for element in root.select("table table, table pre")}
    if not layout_table_ids:
        return
    # Select all elements before renaming any, because renaming a table changes the result of `find_parent`.
    layout_elements = []
    for element in root.select("table, thead, tbody, tr, th, td"):
        table = element if element.name == "table" else element.find_parent("table")
        if id(table) in layout_table_ids:
            layout_elements.append(element)
    for element in layout_elements:
        element.name = "div"


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    with contextlib.suppress(OSError, ValueError):
        resource.setrlimit(resource.RLIMIT_AS, (MAX_ADDRESS_SPACE_BYTES, MAX_ADDRESS_SPACE_BYTES))
    markdown = convert_html_to_markdown(sys.stdin.buffer.read(), sys.argv[1], sys.argv[2] or None)
    sys.stdout.buffer.write(markdown.encode(errors="replace"))
