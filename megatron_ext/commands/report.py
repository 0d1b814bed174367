"""Implement the `report` command."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megatron_ext.options.commands.report import ReportOptions
from megatron_ext.runs.output import Output
from megatron_ext.runs.report import REPORT, write_report
from megatron_ext.runs.report.comparison import Comparison
from megatron_ext.runs.report.pages import is_page
from megatron_ext.runs.report.runs import ReportedRun, read_run
from megatron_ext.util.errors import InputError
from megatron_ext.util.run_files import RUN_RECORD
from megatron_ext.util.text import printable

COMPARISON = "comparison.html"


@dataclass(frozen=True)
class WrittenReport:
    """A written report is a page's path, and what the command line prints before that path."""

    path: Path
    summary: str = ""

    def __str__(self) -> str:
        return self.summary + printable(str(self.path))


def _read(folder: Path) -> ReportedRun:
    try:
        running = Output(folder).is_locked()
        if (folder / RUN_RECORD).is_file():
            return read_run(folder, running=running)
    except OSError as error:
        raise InputError(f"cannot read {error.filename or folder}: {error.strerror}") from None
    if running:
        raise InputError(f"the run in {folder} is still preparing its data; try again once it has started")
    around = next((parent for parent in folder.parents[:2] if (parent / RUN_RECORD).is_file()), None)
    raise InputError(f"{folder} has no {RUN_RECORD}; give {around or 'the --output folder of a run'}")


def _refuse_repeats(folders: Sequence[Path]) -> None:
    seen: dict[Path, Path] = {}
    for folder in folders:
        real = folder.resolve()
        if real in seen:
            raise InputError(f"{seen[real]} and {folder} are the same run; give each run once")
        seen[real] = folder


def _check_page(path: Path, folders: Sequence[Path]) -> None:
    """Refuse a path at which the page would replace anything but an earlier one of its kind."""
    home = path.parent.resolve()
    if path.name == REPORT and (home / RUN_RECORD).is_file():
        if [folder.resolve() for folder in folders] != [home]:
            raise InputError(f"{path} is the report of the run in that folder; choose another --output")
    elif path.exists() and not is_page(path):
        raise InputError(
            f"{path} exists, and is not a page that `report` wrote; name another file with --output"
        )


def written_report(values: Mapping[str, object]) -> WrittenReport:
    options = ReportOptions.parse(values)
    folders = [folder.expanduser().absolute() for folder in options.run]
    runs = [_read(folder) for folder in folders]
    _refuse_repeats(folders)
    default = folders[0] / REPORT if len(runs) == 1 else Path(COMPARISON)
    path = (options.output or default).expanduser().absolute()
    try:
        _check_page(path, folders)
        if len(runs) == 1:
            write_report(runs[0], path)
            return WrittenReport(path)
        comparison = Comparison(runs)
        comparison.write(path)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}; name another file with --output") from None
    return WrittenReport(path, comparison.summary() + "\n")


def report(run: str | Path | Sequence[str | Path], *others: str | Path, **options: Any) -> Path:
    """Write the page of a live or finished run, or one that compares several runs, and return the page's path."""
    first = run if isinstance(run, list | tuple) else [run]
    return written_report({"run": [*first, *others], **options}).path
