"""Describe the model that will read the data: its tokenizer, its chat template and its embedding.

A multimodal model's template is fitted to take a turn as text or as a list of parts. The fitting is done in
Jinja, so an exported model's processor builds the prompts that the model was trained on.
"""

import json
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from pathlib import Path

from megatron_ext.data.media.modalities import MediaFormat
from megatron_ext.data.tokenize.added_tokens import TokenEntry
from megatron_ext.data.tokenize.tokenizer import (
    DEFAULT_TEMPLATE,
    Tokenizer,
    TokenizerUse,
    bos_ids,
    chosen_templates,
    class_correction,
    load_tokenizer,
    stored_templates,
    tokenizer_corrections,
)
from megatron_ext.util import progress
from megatron_ext.util.errors import InputError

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
        {%- for part in message['content'] -%}{{- PLACEHOLDERS.get(part['type']) or part['text'] -}}{%- endfor -%}
    {%- endset -%}{%- endif -%}"""
_NO_BOS = "{%- set bos_token = '' %}"  # for a processor that adds that token itself


def placeholder_texts(tokenizer: Tokenizer, form: MediaFormat) -> dict[str, str]:
    """Return the text that stands for a media item, for each kind whose tokens the tokenizer has."""
    token_text = tokenizer.backend_tokenizer.id_to_token
    found = {kind: list(map(token_text, ids)) for kind, ids in form.tokens.items()}
    return {kind: "".join(tokens) for kind, tokens in found.items() if None not in tokens}


def _rendered(tokenizer: Tokenizer, question: object) -> str:
    turns = [{"role": "user", "content": question}, {"role": "assistant", "content": "Probe2"}]
    try:
        return tokenizer.apply_chat_template(turns, tokenize=False)
    except Exception:  # a template can raise anything; `ChatTemplate` reports it
        return ""


def _fit(tokenizer: Tokenizer, form: MediaFormat, chosen: bool) -> None:
    """Make a tokenizer's template accept both text and lists of parts. `chosen` means that the user chose it."""
    template = tokenizer.get_chat_template()
    texts = placeholder_texts(tokenizer, form)
    parts = [{"type": "text", "text": "Probe1"}]
    if "Probe1" not in _rendered(tokenizer, "Probe1"):
        tokenizer.chat_template = _REWRITE.replace("CHANGE", _TO_PARTS) + template
    elif any(text not in _rendered(tokenizer, [{"type": kind}, *parts]) for kind, text in texts.items()):
        to_text = _TO_TEXT.replace("PLACEHOLDERS", json.dumps(texts))
        tokenizer.chat_template = _REWRITE.replace("CHANGE", to_text) + template
    never_stops = _rendered(tokenizer, "Probe1").strip().endswith("USER: Probe1 ASSISTANT: Probe2")
    if never_stops and not chosen:
        progress.warn(
            "this model's chat template never ends an answer, so --chat-template llava stands in for it"
        )
        tokenizer.chat_template = chosen_templates("llava")
        _fit(tokenizer, form, chosen=True)


def _writes_bos(tokenizer: Tokenizer) -> bool:
    return bool(tokenizer.bos_token) and _rendered(tokenizer, "Probe1").startswith(tokenizer.bos_token)


@dataclass(frozen=True)
class TargetModel:
    """A target model holds all that the data needs to know of a model. Its tokenizer is loaded on first use."""

    folder: Path
    media_format: MediaFormat | None
    embedding_rows: int | None
    chat_template: str | None  # --chat-template
    adapter: Path | None = None  # its folder may hold a chat template
    added: Sequence[TokenEntry] | None = None  # tokens for the tokenizer; the embedding grows to hold all
    context: int | None = None  # the most tokens in a sample, if --rope-scaling overrides config.json

    def __getstate__(self) -> dict[str, object]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    @cached_property
    def tokenizer(self) -> Tokenizer:
        tokenizer = load_tokenizer(self.folder, self.chat_template, added=self.added)
        form = self.media_format
        chosen = bool(self.chat_template)
        processors = self.folder / "chat_template.json"  # the tokenizer's own template may know no media
        if form and not chosen and processors.is_file() and not processors.with_suffix(".jinja").exists():
            tokenizer.chat_template = chosen_templates(str(processors))
        if self.adapter and not chosen:
            tokenizer.chat_template = stored_templates(self.adapter) or tokenizer.chat_template
        if form and tokenizer.chat_template:
            _fit(tokenizer, form, chosen=chosen)
            if self._processor_adds_bos and bos_ids(tokenizer) and _writes_bos(tokenizer):
                tokenizer.chat_template = _NO_BOS + tokenizer.get_chat_template().removeprefix(_NO_BOS)
        return tokenizer

    @property
    def _processor_adds_bos(self) -> bool:
        return self.media_format is not None and self.media_format.processor_adds_bos

    def processor_bos_ids(self) -> list[int]:
        return bos_ids(self.tokenizer) if self._processor_adds_bos and not _writes_bos(self.tokenizer) else []

    def _templates(self) -> dict[str, str]:
        templates = self.tokenizer.chat_template or {}
        return dict(templates) if isinstance(templates, dict) else {DEFAULT_TEMPLATE: templates}

    def has_template(self, template: str | None) -> bool:
        default = self._templates().get(DEFAULT_TEMPLATE, "")
        return template in (default, default.removeprefix(_NO_BOS))

    def tokenizer_use(self, template: str | None, stop_id: int | None) -> TokenizerUse:
        """Return what exports must repeat, given the data's template and the token that ends its answers."""
        templates = {DEFAULT_TEMPLATE: template} if template else {}
        if self.has_template(template) or (self.adapter and not template):
            templates = self._templates()
        corrections = tokenizer_corrections(self.folder)
        corrections |= class_correction(self.tokenizer, self.folder)
        stop_token = None if stop_id is None else self.tokenizer.backend_tokenizer.id_to_token(stop_id)
        return TokenizerUse(templates, corrections, stop_token, self.processor_bos_ids())

    def check_embedded(self, token_id: int, user: object) -> None:
        """Refuse a token id that the embedding lacks and will not gain. `user` names what uses the token."""
        if self.embedding_rows is None or token_id < self.embedding_rows:
            return
        token = self.tokenizer.backend_tokenizer.id_to_token(token_id) if token_id < 2**31 else None
        if token and self.added and not self.adapter:
            return
        shown = f" ({token!r})" if token else ""
        growing = f", or let the embedding grow with --add-tokens {shlex.quote(token)}" if token else ""
        raise InputError(
            f"{user} uses token id {token_id}{shown}, but the model's embedding has only {self.embedding_rows} "
            f"rows (the tokenizer has {len(self.tokenizer)} tokens); use the model's own tokenizer and a template "
            f"that fits it (--chat-template plain fits any){growing}"
        )
