"""Fill the templates of the report's pages. Every value is escaped, so that users' and models' text stays text."""

from functools import cache
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from megatron_ext.util.files import atomic, size_text
from megatron_ext.util.text import printable

_OPENING = '<!doctype html>\n<html lang="en">\n<meta name="generator" content="megatron-ext">'


def plain(value: object) -> str:
    """Return a stored value as text. A dash stands for no value."""
    if value is None:
        return "–"
    if isinstance(value, dict):
        return ": ".join(map(plain, value.values()))
    if isinstance(value, list):
        return "\n".join(map(plain, value))
    if isinstance(value, bool):
        return "yes" if value else "no"
    return f"{value:,}" if isinstance(value, int) else printable(str(value))


def figure(value: float | None) -> str:
    """Return a metric's value as text, in at most ten characters."""
    if value is None:
        return "not finite"
    if abs(value) >= 1e6 or 0 < abs(value) < 1e-3:
        return f"{value:.2e}"
    return f"{value:,.1f}" if abs(value) >= 100 else f"{value:.4f}"


@cache
def _templates() -> Environment:
    jinja = Environment(
        loader=FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        auto_reload=False,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    jinja.filters |= {"plain": plain, "size": size_text, "figure": figure}
    return jinja


def write_page(path: Path, template: str, **values: object) -> None:
    page = _templates().get_template(f"{template}.html.jinja").render(**values)
    with atomic(path) as temporary:
        temporary.write_text(f"{_OPENING}\n{page}\n", encoding="utf-8", errors="replace")


def is_page(path: Path) -> bool:
    """Return True if a file is a page that `write_page` wrote."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(_OPENING)) == _OPENING.encode()
