"""Builders that the tests of prompts share."""

from megatron_ext.data.prompts.loading import prepare_prompts
from megatron_ext.data.samples import answers_of
from megatron_ext.data.tokenize.model import TargetModel
from megatron_ext.families import read_media_format
from megatron_ext.options.data import DataOptions

TYPES = {"city": "string", "days": "integer", "exact": "boolean", "hours": "array", "near": "object"}
PARAMETERS = {"type": "object", "properties": {key: {"type": TYPES[key], "description": ""} for key in TYPES}}
TOOL = {"type": "function", "function": {"name": "weather", "description": "Any.", "parameters": PARAMETERS}}


def call(**arguments):
    return {"type": "function", "function": {"name": "weather", "arguments": arguments}}


def target(folder, options):
    return TargetModel(folder, read_media_format(folder, options), 200_000, options.chat_template)


def open_prompts(folder, data, seed=0, **values):
    options = DataOptions.parse({"data": data, **values})
    return prepare_prompts(options, target(folder, options), seed)


def rows_of(prompts):
    return [prompts.row(index) for index in range(len(prompts))]


def ids_of(prompts):
    return [prompts[index].ids.tolist() for index in range(len(prompts))]


def served(tokenizer, turns, tools=None, **arguments):
    return tokenizer.apply_chat_template(
        turns, tools=tools, add_generation_prompt=True, return_dict=False, **arguments
    )


def before_last_answer(sample):
    """The tokens that a training sample has before its last unbroken run of targets."""
    whole = answers_of(sample)[0]
    starts = (whole.trained[1:] & ~whole.trained[:-1]).nonzero()[0] + 1
    return whole.ids[: starts[-1]].tolist()
