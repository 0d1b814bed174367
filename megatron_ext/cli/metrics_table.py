"""What `evaluate` shows a person."""

from collections import defaultdict

from megatron_ext.util.text import printable


def metrics_table(metrics: dict[str, float]) -> str:
    """A block for all of the data, then one for each entry. Keys are `[eval_]METRIC[/ENTRY]`."""
    blocks = defaultdict[str, list[str]](list)
    for key, value in metrics.items():
        name, _, entry = key.partition("/")
        title = entry or "all data"
        if name.startswith("eval_"):
            title = f"validation: {title}"
        blocks[title].append(f"  {name.removeprefix('eval_'):<18}{value:>12.4f}")
    return "\n".join(line for title, lines in blocks.items() for line in (printable(title), *lines))
