"""Tell a user who generates with a run's result that the run built its prompts in another way."""

import shlex
from pathlib import Path

from megatron_ext.options.base import flags
from megatron_ext.options.job import JobOptions
from megatron_ext.util import progress
from megatron_ext.util.files import read_json
from megatron_ext.util.run_files import RUN_RECORD, run_that_wrote

_NOT_EXPORTED = ("system", "chat_template_kwargs", "sep_token")


def warn_of_other_prompts(options: JobOptions) -> None:
    """Warn of a run's options that shaped its prompts, but that neither its export nor these options hold."""
    name = options.adapter or options.model
    run = run_that_wrote(Path(name).expanduser())
    trained = read_json(run / RUN_RECORD)["options"] if run else None
    if not isinstance(trained, dict):
        return
    missing = {key: trained[key] for key in _NOT_EXPORTED if trained.get(key) and not options.given(key)}
    if missing:
        progress.warn(
            f"{name} was trained with {shlex.join(flags(missing))}; add that to get the same prompts"
        )
