"""Define the options of `chat`."""

from megatron_ext.options.commands.shared import ModelOptions, borrowed
from megatron_ext.options.generation import SamplingOptions

_FOR_ONE_ANSWER = ("max_new_tokens", "temperature", "top_p", "top_k", "cache_tokens")
ChatSampling = borrowed("ChatSampling", SamplingOptions.title, SamplingOptions, _FOR_ONE_ANSWER)


class ChatOptions(ModelOptions, ChatSampling):  # type: ignore[misc, valid-type]
    """The options of `chat` are those of the model, and those that say how one answer is drawn."""
