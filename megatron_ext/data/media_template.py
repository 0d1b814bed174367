"""Fits a chat template to a multimodal model, so that it takes a turn as text or as a list of parts.

The fitting is done in Jinja, so an exported model's processor builds the prompts that it was trained on.
"""

import json
from pathlib import Path
from typing import Any

from megatron_ext import progress
from megatron_ext.data.media_format import read_format
from megatron_ext.data.modalities import MediaFormat
from megatron_ext.data.options import EncodingOptions
from megatron_ext.data.tokenizer import Tokenizer, load_tokenizer, template_text

_REWRITE = """{%- set fitted = namespace(messages=[]) -%}
{%- for message in messages -%}
    {%- set content = message['content'] -%}
    CHANGE
    {%- set fitted.messages = fitted.messages + [dict(message, content=content)] -%}
{%- endfor -%}
{%- set messages = fitted.messages -%}
"""
_TO_PARTS = (
    "{%- if content is string -%}{%- set content = [{'type': 'text', 'text': content}] -%}{%- endif -%}"
)
_TO_TEXT = """{%- if content is sequence and content is not string -%}{%- set content -%}
        {%- for part in message['content'] -%}{{- SPELLINGS.get(part['type']) or part['text'] -}}{%- endfor -%}
    {%- endset -%}{%- endif -%}"""


def spellings(tokenizer: Tokenizer, form: MediaFormat) -> dict[str, str]:
    """The text that stands for an item of each kind whose tokens this tokenizer has."""
    found = {
        kind: list(map(tokenizer.backend_tokenizer.id_to_token, ids)) for kind, ids in form.tokens.items()
    }
    return {kind: "".join(tokens) for kind, tokens in found.items() if None not in tokens}


def _rendered(tokenizer: Tokenizer, question: Any) -> str:
    turns = [{"role": "user", "content": question}, {"role": "assistant", "content": "Probe2"}]
    try:
        return tokenizer.apply_chat_template(turns, tokenize=False)
    except Exception:  # a template can raise anything; `ChatTemplate` reports it
        return ""


def _fit(tokenizer: Tokenizer, form: MediaFormat, chosen: bool) -> None:
    own, texts = tokenizer.get_chat_template(), spellings(tokenizer, form)
    parts = [{"type": "text", "text": "Probe1"}]
    if "Probe1" not in _rendered(tokenizer, "Probe1"):
        tokenizer.chat_template = _REWRITE.replace("CHANGE", _TO_PARTS) + own
    elif any(text not in _rendered(tokenizer, [{"type": kind}, *parts]) for kind, text in texts.items()):
        tokenizer.chat_template = (
            _REWRITE.replace("CHANGE", _TO_TEXT.replace("SPELLINGS", json.dumps(texts))) + own
        )
    never_stops = _rendered(tokenizer, "Probe1").strip().endswith("USER: Probe1 ASSISTANT: Probe2")
    if never_stops and not chosen:
        progress.warn(
            "this model's chat template never ends an answer, so --chat-template llava stands in for it"
        )
        tokenizer.chat_template = template_text("llava")
        _fit(tokenizer, form, chosen=True)


def load_reader(folder: Path, options: EncodingOptions) -> tuple[Tokenizer, MediaFormat | None]:
    """A model's tokenizer with its chat template, and how the model takes media if it does."""
    form, tokenizer = read_format(folder, options), load_tokenizer(folder, options.chat_template)
    processors = folder / "chat_template.json"
    if (
        form
        and not options.chat_template
        and processors.is_file()
        and not (folder / "chat_template.jinja").exists()
    ):
        tokenizer.chat_template = template_text(str(processors))  # the tokenizer's own may know no media
    if form and tokenizer.chat_template:
        _fit(tokenizer, form, chosen=bool(options.chat_template))
    return tokenizer, form
