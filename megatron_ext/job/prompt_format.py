"""Build prompts for a run's result in the way that the run built them."""

import shlex
from pathlib import Path

from megatron_ext.options.base import flags
from megatron_ext.options.job import JobOptions
from megatron_ext.util import progress
from megatron_ext.util.files import read_json
from megatron_ext.util.run_files import RUN_RECORD, run_that_wrote

_NOT_EXPORTED = ("system", "chat_template_kwargs", "sep_token")


def with_runs_prompt_format(options: JobOptions) -> JobOptions:
    """Add the options that shaped a run's prompts, but that neither its export nor these options hold.

    An option that the user set to None stays off.
    """
    name = options.adapter or options.model
    run = run_that_wrote(Path(name).expanduser())
    trained = read_json(run / RUN_RECORD)["options"] if run else None
    if not isinstance(trained, dict) or options.given("sep_token"):
        return options
    unset = [key for key in _NOT_EXPORTED if key not in options.model_fields_set]
    missing = {key: trained[key] for key in unset if trained.get(key)}
    if options.given("chat_template"):  # a separator would set that template aside
        missing.pop("sep_token", None)
    if not missing:
        return options
    checked = JobOptions.parse({"task": "sft", "model": name, "data": name, **missing})
    progress.say(f"Prompts get {shlex.join(flags(missing))}, which {name} was trained with")
    return options.changed(**{key: getattr(checked, key) for key in missing})
