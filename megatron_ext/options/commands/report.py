"""Define the options of `report`."""

from pathlib import Path
from typing import Annotated

from pydantic import BeforeValidator, Field

from megatron_ext.options.base import Options, as_list


class ReportOptions(Options):
    title = "Report"

    run: Annotated[list[Path], BeforeValidator(as_list), Field(min_length=1)]
    """The --output folder of a run, which may still be training. Several runs are compared on one page."""
    output: Path | None = Field(None, title="FILE")
    """The page to write (default: report.html in the run's folder, or ./comparison.html for several runs)."""
