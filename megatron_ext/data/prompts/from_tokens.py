"""Build cached prompts from tokenized shards, by cutting each sample before its last answer."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from copy import copy
from pathlib import Path

import numpy as np

from megatron_ext.data.prompts.answers import AnswerParser
from megatron_ext.data.prompts.building import refuse_empty, write_prompts
from megatron_ext.data.prompts.encoding import EncodedPrompt, untrained, with_solution
from megatron_ext.data.prompts.records import PROMPT
from megatron_ext.data.prompts.rows import PromptRow
from megatron_ext.data.prompts.storage import PromptChunk, RowPlace
from megatron_ext.data.records.parts import is_blank
from megatron_ext.data.report import InvalidRow, UselessRow, place
from megatron_ext.data.samples import Sample, answers_of
from megatron_ext.data.shards.building import check_unchanged
from megatron_ext.data.shards.pai import ForeignShards
from megatron_ext.data.shards.storage import Manifest, Shards
from megatron_ext.data.shards.writing import writing_shards
from megatron_ext.data.tokenize.chat.template import ChatTemplate
from megatron_ext.data.tokenize.model import TargetModel
from megatron_ext.data.tokenize.tokenizer import end_of_text_id
from megatron_ext.options.data import EncodingOptions
from megatron_ext.util.errors import InputError
from megatron_ext.util.stamps import Stamps

_AT_ONCE = 256  # documents
_LONGEST_HEADER = 32  # tokens


class TokenPrompts:
    """This class finds the prompts in one prefix's samples. A prompt is the context in which its answer is trained."""

    def __init__(
        self, shards: Shards | ForeignShards, name: str, options: EncodingOptions, model: TargetModel
    ) -> None:
        self._shards = shards
        self._name = name
        self._model = model
        self._manifest = shards.manifest if isinstance(shards, Shards) else None
        self._template = self._manifest.chat_template if self._manifest else None
        self._stops = self._manifest.stop_token_ids if self._manifest else [end_of_text_id(model.tokenizer)]
        self._made_with = self._manifest.made_with if self._manifest else {}
        if "train_on_prompt" in self._made_with:
            raise InputError(
                f"{name} was made with --train-on-prompt, so nothing marks where its answers start",
                "give the data files in its place",
            )
        self._parser = AnswerParser(options, model, self._stops, self._template)

    def _decoded(self, ids: Sequence[int]) -> str:
        return self._model.tokenizer.backend_tokenizer.decode(ids, skip_special_tokens=False)

    def _header(self) -> str:
        """Return the text that starts an answer in the shards' template, or in the model's if they record none."""
        tokenizer = copy(self._model.tokenizer)
        tokenizer.chat_template = self._template or tokenizer.chat_template
        with suppress(InputError):
            return ChatTemplate(tokenizer, {}).header.lstrip()
        return ""

    def _answer_start(self, sample: Sample, header: str) -> int:
        targets = np.flatnonzero(sample.trained)
        if "loss_scale" in self._made_with:  # a rule may leave gaps within an answer
            earlier = np.flatnonzero(np.isin(sample.ids[: targets[-1] - 1], self._stops))
        else:
            earlier = np.flatnonzero(~sample.trained[: targets[-1]])
        start = int(targets[targets > earlier.max(initial=0)][0])
        ids = sample.ids[start : start + _LONGEST_HEADER].tolist()
        if header and self._decoded(ids).lstrip().startswith(header):  # as after --train-header
            return start + next(
                count for count in range(len(ids) + 1) if header in self._decoded(ids[:count])
            )
        return start

    def _conversation(self, document: int, header: str) -> EncodedPrompt:
        assert isinstance(self._shards, Shards)
        sample = answers_of(self._shards.sample(document))[0]
        start = self._answer_start(sample, header)
        ids = sample.ids[:start].tolist()
        answer = sample.ids[start : np.flatnonzero(sample.trained)[-1] + 1].tolist()
        ends = [position for position, token in enumerate(answer) if token in self._stops]
        reference = None
        if ends and sample.label:  # an answer with no end was cut
            reference = self._parser.message(ids, answer[: ends[-1]])
        if reference and is_blank(reference):
            reference = None
        row = PromptRow(0, "", self._decoded(ids), None, reference, with_solution({}, reference))
        return EncodedPrompt(untrained(ids, tuple(item for item in sample.media if item.start < start)), row)

    def _text(self, document: int) -> EncodedPrompt:
        shards = self._shards
        ids = shards.sequences(*shards.boundaries[document : document + 2]).tolist()
        if ids and ids[-1] in self._stops:
            ids.pop()
        if not ids:
            raise UselessRow("the text is empty")
        if min(ids) < 0:
            raise InvalidRow("the document holds negative ids, so it is not text; set --shard-layout")
        self._model.check_embedded(max(ids), self._name)
        media = shards.media[document] if isinstance(shards, Shards) and shards.media else ()
        row = PromptRow(0, "", self._decoded(ids), None, None, {}, is_continued=True)
        return EncodedPrompt(untrained(ids, media), row)

    def _chunks(self, documents: Sequence[int]) -> Iterator[PromptChunk]:
        is_text = self._shards.kind.windowed
        header = "" if is_text else self._header()
        for first in range(0, len(documents), _AT_ONCE):
            some = documents[first : first + _AT_ONCE]
            chunk = PromptChunk(self._name, rows_read=len(some), rows_parsed=len(some))
            for position, document in enumerate(some, first):
                with chunk.report.row(place(self._name, document + 1)):
                    prompt = self._text(document) if is_text else self._conversation(document, header)
                    chunk.add_prompt(prompt, RowPlace(position, document + 1, document + 1))
            yield chunk

    def build(self, documents: Sequence[int], prefix: Path, inputs: Stamps) -> Manifest:
        with writing_shards(prefix, 2**31 - 1) as writer:
            report, _ = write_prompts(writer, self._chunks(documents), prefix, len(documents))
            report.refuse_invalid()
            check_unchanged(inputs)
            refuse_empty(writer, report, [self._name])
            separator = self._manifest.sep_token_id if self._manifest else None
            tokenizer = self._model.tokenizer
            return writer.publish(report, PROMPT, tokenizer, self._stops, separator, self._template)
