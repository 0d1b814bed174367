"""Records a half-finished run of a later version. Use it as `record.py`, in a copy of `formats/`.

Each folder of `later/` is named after the commit that wrote it, and is never written again.
"""

import sys
from pathlib import Path

from tests.pinned import record_formats

JOB = "trees"  # it validates and keeps its best step, which the later formats record in other ways

if __name__ == "__main__":
    record_formats.keep_half_finished(record_formats.run_job(JOB), Path(sys.argv[1]))
