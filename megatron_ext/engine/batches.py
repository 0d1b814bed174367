"""Read a global batch's samples, and build one replica's microbatches from them."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from megatron_ext.data.batch.microbatch import Microbatch, build_microbatch
from megatron_ext.data.media.decoding import tower_input
from megatron_ext.data.media.modalities import Ints, Media, Tower
from megatron_ext.data.samples import Dataset, Pair, Sample, conversations_of, target_counts
from megatron_ext.data.shards.indexed import REBUILD
from megatron_ext.job.end_token import EndSwap
from megatron_ext.objectives.base import GlobalBatch
from megatron_ext.objectives.inputs import Arrays, Provider, SideRows, sample_arrays, token_arrays
from megatron_ext.options.layout import LayoutOptions
from megatron_ext.parallel.layout import Layout
from megatron_ext.parallel.step_plan import FILLER, divide, plan_step
from megatron_ext.parallel.together import together
from megatron_ext.util import progress
from megatron_ext.util.errors import InputError
from megatron_ext.util.stamps import Stamps

_DECODING_THREADS = 4
_STUB = Sample(np.zeros(2, dtype=np.int64), np.array([False, True]))


@dataclass
class Lookahead:
    """A lookahead holds the batch that a thread is building. If a rank cannot read it, all learn so in time to save."""

    coming: "Future[Batch] | None"
    failed_anywhere: bool = False  # set by the collective that ends this batch

    def failed(self) -> bool:
        return self.coming is not None and isinstance(self.coming.exception(), InputError)


class SideBatch(NamedTuple):
    """A side batch holds extra samples that the policy scores before the main batch, such as KTO's mismatched rows."""

    provider: Provider
    rows: SideRows
    batch: "Batch"


@dataclass(frozen=True)
class Batch:
    """A batch holds the sample lengths of a whole global batch, and the microbatches of one data-parallel replica."""

    dataset: Dataset
    indices: Ints  # [samples] of the whole global batch; a sample's slot is its place here
    lengths: Ints  # [samples]
    answer_lengths: Ints  # [samples, 1 or 2]
    microbatches: list[Microbatch]  # this replica's
    media: list[Media]  # of the whole global batch
    arrays: Arrays  # from the objective's providers, with a row for each sample
    side_batches: Sequence[SideBatch] = ()
    lookahead: Lookahead | None = None

    @property
    def global_batch(self) -> GlobalBatch:
        return GlobalBatch(self.answer_lengths, self.arrays)

    @property
    def computed_share(self) -> float:
        """Return the fraction of this replica's tokens that are computed. Others repeat a prefix or predict nothing."""
        real = [microbatch for microbatch in self.microbatches if microbatch.slots[0] != FILLER]
        given = sum(int(self.lengths[microbatch.slots].sum()) for microbatch in real)
        return min(1.0, sum(microbatch.tokens.size for microbatch in real) / given) if real else 1.0

    def locate(self, chosen: NDArray[np.bool_]) -> str:
        """Return the data locations of the first ten samples that a boolean mask selects, for an error message."""
        places = [self.dataset.locate(int(index)) for index in self.indices[chosen][:10]]
        more = chosen.sum() - len(places)
        return ", ".join(places) + (f" and {more} more" if more else "")


def decode_media(wanted: Iterable[tuple[Tower, Sequence[Media], list[NDArray[np.number]]]]) -> None:
    """Decode each list of items for its tower in several threads, and add the results to the list beside it."""
    with ThreadPoolExecutor(_DECODING_THREADS) as pool:
        coming = [
            (inputs, [pool.submit(tower_input, item, tower) for item in items])
            for tower, items, inputs in wanted
        ]
        for inputs, futures in coming:
            inputs.extend(future.result() for future in futures)
            progress.tick()


def _finish(future: Future[Batch]) -> None:
    future.result()  # and return nothing, since `together` sends results to every rank


@dataclass(frozen=True)
class Batcher:
    """A batcher reads a step's samples, and builds the microbatches that the step plan gives one replica."""

    options: LayoutOptions
    layout: Layout
    replica: int
    token_multiple: int
    default_tokens: int  # a microbatch's budget, unless the options give one
    vocab_size: int
    stamps: Stamps  # of the files that the datasets map
    stems: Collection[Tower]  # the towers whose media this rank decodes
    has_head: bool  # whether this rank scores targets
    share_prefixes: bool
    every_token: bool  # whether to feed tokens that no target needs, as a balance loss counts them
    end_swap: EndSwap | None

    def each(
        self, dataset: Dataset, steps: Iterable[Ints], providers: Sequence[Provider] = ()
    ) -> Iterator[Batch]:
        """Yield a batch for each step, and build the next in a thread. All ranks get any rank's `InputError`."""
        with ThreadPoolExecutor(1) as pool:
            coming = (pool.submit(self.build, dataset, indices, providers) for indices in steps)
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

    def read(self, dataset: Dataset, indices: Ints) -> list[Sample | Pair]:
        """Return these samples, or refuse them if their files have changed or are damaged."""
        self._check_unchanged()  # reading a mapped file that has been cut short would crash
        samples = [dataset[int(index)] for index in indices]
        self._check_unchanged()
        for index, sample in zip(indices, samples, strict=True):
            for side in conversations_of(sample):
                # One rank would fail on such an id, and TP ranks would all take it for another's.
                if side.ids.min() < 0 or side.ids.max() >= self.vocab_size:
                    raise InputError(
                        f"{dataset.locate(int(index))} holds a token id outside the model's {self.vocab_size:,}, "
                        f"so its shards are damaged; {REBUILD}"
                    )
        return samples

    def _microbatch(
        self, samples: list[Sample | Pair], indices: Ints, slots: Ints, providers: Sequence[Provider]
    ) -> Microbatch:
        is_filler = slots[0] == FILLER
        stub = Pair(_STUB, _STUB, 1) if isinstance(samples[0], Pair) else _STUB
        chosen = [stub] if is_filler else [samples[slot] for slot in slots]
        microbatch = build_microbatch(
            chosen, slots, self.options.batch_form, self.token_multiple, self.share_prefixes, self.every_token
        )
        if self.has_head and not is_filler:
            slots = microbatch.slots  # sharing prefixes may have reordered the samples
            arrays = token_arrays(providers, indices[slots], [samples[slot] for slot in slots])
            microbatch = replace(microbatch, arrays=arrays)
        if self.end_swap:
            is_end = microbatch.targets == self.end_swap.template
            microbatch = replace(
                microbatch, targets=np.where(is_end, self.end_swap.model, microbatch.targets)
            )
        return microbatch

    def build(
        self,
        dataset: Dataset,
        indices: Ints,
        providers: Sequence[Provider] = (),
        share: list[Ints] | None = None,
    ) -> Batch:
        """Build a batch of these samples. `share` can set this replica's microbatches, as positions in `indices`."""
        samples = self.read(dataset, indices)
        lengths = dataset.lengths(indices)
        if share is None:
            shares = divide(lengths, self.options, self.layout, self.default_tokens)
        else:
            shares = [share] * self.layout.dp
        planned = plan_step(shares, self.layout)[self.replica]
        microbatches = [self._microbatch(samples, indices, slots, providers) for slots in planned]
        towers = (entry for microbatch in microbatches for entry in microbatch.towers.items())
        decode_media((tower, media.items, media.inputs) for tower, media in towers if tower in self.stems)
        side_batches = []
        for provider in providers:
            rows = provider.side_rows(indices)
            if rows:
                side_batches.append(SideBatch(provider, rows, self.build(rows.dataset, rows.indices)))
        media = [item for sample in samples for item in sample.media]
        arrays = sample_arrays(providers, indices, samples)
        return Batch(
            dataset, indices, lengths, target_counts(samples), microbatches, media, arrays, side_batches
        )
