"""A step's samples, divided into this replica's microbatches. Every rank works this out by itself."""

from collections.abc import Collection, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from numpy.typing import NDArray

from megatron_ext.data.batch.microbatch import Microbatch, build_microbatch
from megatron_ext.data.batch.sampling import plan_microbatches
from megatron_ext.data.media.decoding import tower_input
from megatron_ext.data.media.modalities import Ints, Media, Tower
from megatron_ext.data.samples import Dataset, Pair, Sample, answers_of
from megatron_ext.data.shards.indexed import REBUILD
from megatron_ext.options.job import JobOptions
from megatron_ext.parallel.layout import Layout
from megatron_ext.parallel.together import together
from megatron_ext.util import progress
from megatron_ext.util.errors import InputError
from megatron_ext.util.stamps import Stamps

FILLER = -1  # the slot of a microbatch that only keeps a schedule in step, and weighs nothing
_FEWEST_TOKENS = 256  # below this, smaller microbatches lose more in the products than they save in bubbles
_DECODING_THREADS = 4
_STUB = Sample(np.zeros(2, dtype=np.int64), np.array([False, True]))


@dataclass
class Lookahead:
    """The next batch, which a thread is building. If a rank cannot read it, all learn so in time to save."""

    coming: "Future[Batch] | None"
    failed_anywhere: bool = False  # set by the collective that ends this batch

    def failed(self) -> bool:
        return self.coming is not None and isinstance(self.coming.exception(), InputError)


@dataclass(frozen=True)
class Batch:
    dataset: Dataset
    indices: Ints  # [samples] of the whole global batch; a sample's slot is its place here
    lengths: Ints  # [samples]
    answer_lengths: Ints  # [samples, 1 or 2]
    microbatches: list[Microbatch]  # this replica's
    media: list[Media]  # of the whole global batch
    lookahead: Lookahead | None = None

    @property
    def computed_share(self) -> float:
        """How many of this replica's tokens go through the model; the rest are borrowed or predict nothing."""
        real = [microbatch for microbatch in self.microbatches if microbatch.slots[0] != FILLER]
        given = sum(int(self.lengths[microbatch.slots].sum()) for microbatch in real)
        return min(1.0, sum(microbatch.tokens.size for microbatch in real) / given) if real else 1.0

    def locate(self, chosen: NDArray[np.bool_]) -> str:
        places = [self.dataset.locate(int(index)) for index in self.indices[chosen][:10]]
        return ", ".join(places) + (
            f" and {chosen.sum() - len(places)} more" if chosen.sum() > len(places) else ""
        )


def _finish(future: Future[Batch]) -> None:
    future.result()


def divide(lengths: Ints, options: JobOptions, layout: Layout, default_tokens: int) -> list[list[Ints]]:
    """[replica][microbatch] slots, longest microbatch first."""
    if size := options.micro_batch_size:
        shares = plan_microbatches(lengths, layout.dp, int(lengths.sum()))
        whole = [share[0] if share else np.zeros(0, dtype=np.int64) for share in shares]
        ranked = [slots[np.argsort(-lengths[slots], kind="stable")] for slots in whole]
        counts = [-(-len(slots) // size) for slots in ranked]
        return [[slots[i::count] for i in range(count)] for slots, count in zip(ranked, counts, strict=True)]
    budget = options.micro_batch_tokens or default_tokens
    if layout.pp > 1 and not options.micro_batch_tokens:  # aim at a bubble of an eighth
        budget = min(budget, max(_FEWEST_TOKENS, int(lengths.sum()) // (8 * layout.dp * (layout.pp - 1))))
    return plan_microbatches(lengths, layout.dp, budget)


def pipeline_order(longest_first: list[Ints]) -> list[Ints]:
    """Rising, then falling: the pipeline fills and drains on short microbatches, and neighbours stay alike."""
    return [*reversed(longest_first[1::2]), *longest_first[::2]]


@dataclass(frozen=True)
class Batcher:
    options: JobOptions
    layout: Layout
    replica: int
    token_multiple: int
    default_tokens: int  # a microbatch's budget, unless the options give one
    vocab_size: int
    stamps: Stamps  # of the files that the datasets map
    stems: Collection[Tower] = ()  # the towers whose media this rank decodes
    share_prefixes: bool = False

    def _decode(self, microbatches: list[Microbatch]) -> None:
        wanted = [
            (tower, own)
            for batch in microbatches
            for tower, own in batch.towers.items()
            if tower in self.stems
        ]
        with ThreadPoolExecutor(_DECODING_THREADS) as pool:
            coming = [[pool.submit(tower_input, item, tower) for item in own.items] for tower, own in wanted]
            for (_, own), futures in zip(wanted, coming, strict=True):
                own.inputs.extend(future.result() for future in futures)
                progress.tick()

    @property
    def fewest_microbatches(self) -> int:
        """A schedule needs one at least; an interleaved one, a multiple of PP."""
        return self.layout.pp if self.layout.virtual_stages > 1 else 1

    def each(self, dataset: Dataset, steps: Iterable[Ints]) -> Iterator[Batch]:
        """Builds the next batch in a thread while the caller runs this one. All ranks get any rank's `InputError`."""
        with ThreadPoolExecutor(1) as pool:
            coming = (pool.submit(self, dataset, indices) for indices in steps)
            # No collective has yet told whether the first batch failed on some rank.
            lookahead = Lookahead(next(coming, None), failed_anywhere=True)
            while current := lookahead.coming:
                if lookahead.failed_anywhere:
                    together(partial(_finish, current))
                lookahead = Lookahead(next(coming, None))
                yield replace(current.result(), lookahead=lookahead)

    def _check_unchanged(self) -> None:
        if path := self.stamps.overwritten():
            raise InputError(f"{path} was written to after this run checked it")

    def _read(self, dataset: Dataset, indices: Ints) -> list[Sample | Pair]:
        self._check_unchanged()  # reading a mapped file that has been cut short would crash
        samples = [dataset[int(index)] for index in indices]
        self._check_unchanged()
        for index, sample in zip(indices, samples, strict=True):
            for side in answers_of(sample):
                # One rank would fail on such an id, and TP ranks would all take it for another's.
                if side.ids.min() < 0 or side.ids.max() >= self.vocab_size:
                    raise InputError(
                        f"{dataset.locate(int(index))} holds a token id outside the model's {self.vocab_size:,}, "
                        f"so its shards are damaged; {REBUILD}"
                    )
        return samples

    def __call__(self, dataset: Dataset, indices: Ints, share: list[Ints] | None = None) -> Batch:
        """`share` overrides which slots form this replica's microbatches."""
        samples = self._read(dataset, indices)
        lengths = dataset.lengths(indices)
        if share is None:
            share = divide(lengths, self.options, self.layout, self.default_tokens)[self.replica]
        form = self.options.batch_form
        multiple = self.token_multiple
        microbatches = [
            build_microbatch([samples[slot] for slot in slots], slots, form, multiple, self.share_prefixes)
            for slots in (pipeline_order(share) if self.layout.pp > 1 else share)
        ]
        self._decode(microbatches)
        stub = Pair(_STUB, _STUB, 1) if isinstance(samples[0], Pair) else _STUB
        while not microbatches or len(microbatches) % self.fewest_microbatches:
            microbatches.append(build_microbatch([stub], [FILLER], form, multiple))
        answer_lengths = np.array(
            [[answer.trained.sum() for answer in answers_of(sample)] for sample in samples]
        )
        return Batch(
            dataset,
            indices,
            lengths,
            answer_lengths,
            microbatches,
            [item for sample in samples for item in sample.media],
        )
