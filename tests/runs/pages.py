"""Read the parts of a report's page."""

import html
import re


def _text(markup):
    return " ".join(html.unescape(re.sub("<[^>]+>", " ", markup)).split())


def section(page, name):
    """Return the text of the page's element with this id, or None if it has none."""
    found = re.search(rf'<(section|p|div)[^>]* id="{name}">(.*?)^</\1>', page, re.S | re.M)
    if not found:
        return None
    return _text(found[2])


def listed_flags(page):
    return set(re.findall(r"<th>(--[\w-]+)</th>", page))


def table_rows(page, name):
    """Return the cells of each row in a section's table, by the row's title."""
    found = re.search(rf'<section[^>]* id="{name}">(.*?)^</section>', page, re.S | re.M)
    rows = {}
    for title, cells in re.findall(r'<th scope="row">(.*?)</th>(.*?)</tr>', found[1], re.S):
        rows[html.unescape(title.replace("<wbr>", ""))] = [
            _text(cell) for cell in re.findall("<td>(.*?)</td>", cells, re.S)
        ]
    return rows
