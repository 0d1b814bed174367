"""Fits a chat template to a multimodal model, so that it takes a turn as text or as a list of parts.

The fitting is done in Jinja, so an exported model's processor builds the prompts that it was trained on.
"""

import json
from pathlib import Path

from megatron_ext.data.media.modalities import MediaFormat
from megatron_ext.data.tokenize.tokenizer import (
    Tokenizer,
    bos_ids,
    chosen_templates,
    load_tokenizer,
    stored_templates,
)
from megatron_ext.options.data import EncodingOptions
from megatron_ext.util import progress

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
NO_BOS = "{%- set bos_token = '' %}"  # for a processor that adds that token itself


def spellings(tokenizer: Tokenizer, form: MediaFormat) -> dict[str, str]:
    """The text that stands for an item of each kind whose tokens this tokenizer has."""
    found = {
        kind: list(map(tokenizer.backend_tokenizer.id_to_token, ids)) for kind, ids in form.tokens.items()
    }
    return {kind: "".join(tokens) for kind, tokens in found.items() if None not in tokens}


def _rendered(tokenizer: Tokenizer, question: object) -> str:
    turns = [{"role": "user", "content": question}, {"role": "assistant", "content": "Probe2"}]
    try:
        return tokenizer.apply_chat_template(turns, tokenize=False)
    except Exception:  # a template can raise anything; `ChatTemplate` reports it
        return ""


def _fit(tokenizer: Tokenizer, form: MediaFormat, chosen: bool) -> None:
    own = tokenizer.get_chat_template()
    texts = spellings(tokenizer, form)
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
        tokenizer.chat_template = chosen_templates("llava")
        _fit(tokenizer, form, chosen=True)


def _spells_bos(tokenizer: Tokenizer) -> bool:
    return bool(tokenizer.bos_token) and _rendered(tokenizer, "Probe1").startswith(tokenizer.bos_token)


def processor_bos_ids(tokenizer: Tokenizer, form: MediaFormat | None, first_rules: bool = False) -> list[int]:
    """The ids that the model's processor puts before a rendered conversation."""
    adds = form is not None and form.processor_adds_bos and not first_rules and not _spells_bos(tokenizer)
    return bos_ids(tokenizer) if adds else []


def load_fitted_tokenizer(
    folder: Path, form: MediaFormat | None, options: EncodingOptions, adapter: Path | None, first_rules: bool
) -> Tokenizer:
    """A model's tokenizer with its chat template, fitted to its media if it takes any.

    `first_rules` leaves out the corrections made since the first release, for a run that it began.
    """
    tokenizer = load_tokenizer(folder, options.chat_template, corrected=not first_rules)
    chosen = bool(options.chat_template)
    processors = folder / "chat_template.json"
    if form and not chosen and processors.is_file() and not (folder / "chat_template.jinja").exists():
        tokenizer.chat_template = chosen_templates(str(processors))  # the tokenizer's own may know no media
    if adapter and not chosen and not first_rules:
        tokenizer.chat_template = stored_templates(adapter) or tokenizer.chat_template
    if form and tokenizer.chat_template:
        _fit(tokenizer, form, chosen=chosen)
        if form.processor_adds_bos and not first_rules and bos_ids(tokenizer) and _spells_bos(tokenizer):
            tokenizer.chat_template = NO_BOS + tokenizer.get_chat_template().removeprefix(NO_BOS)
    return tokenizer
