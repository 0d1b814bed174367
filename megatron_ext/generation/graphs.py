"""Replay decoding steps as CUDA graphs, since launching a step's kernels takes the host longer than a GPU runs them.

A graph serves one stage and one number of rows. Its first two steps run eagerly, which compiles kernels and connects
NCCL, and shows whether the host waits for the GPU. The third is captured, and the graph is used only if its replay
equals the eager step. Graphs read the cache and the weights where they were, so they last for one call of the sampler.
"""

import math
import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_ext.kernel_checks.comparison import LIMITS
from megatron_ext.kernels.cache import Step
from megatron_ext.kernels.cuda.tiles import power_of_two
from megatron_ext.models.model import Model
from megatron_ext.models.stage import Caches, Stage
from megatron_ext.parallel import status
from megatron_ext.util import progress
from megatron_ext.weights.tensors import DTYPES

WAITS = "a step waits for the GPU"  # an obstacle to graphs that is no fault
_EAGER_STEPS = 2
_FEW_ROWS = 32  # up to here, padding costs so little that only powers of two get a graph
_TRIED_SLOTS = 2  # whose recurrent states a comparison copies and restores
_WAIT_WARNING = "called a synchronizing CUDA operation"  # torch's words


@dataclass
class GraphRecord:
    """A graph record holds what became of a sampler's graphs on this rank, over all its calls."""

    compares_every_replay: bool = False  # and not only each graph's first
    replays: int = 0
    error: float = 0.0  # the largest relative difference between a replay and the eager step
    obstacle: str = ""  # why steps now run eagerly


def may_use_graphs(model: Model) -> bool:
    """Return whether a model's steps are padded for graphs. All ranks give the same answer."""
    groups = model.groups
    # Under EP the host waits in each layer, and Transformer Engine keeps state of its own on the host.
    if groups.layout.ep > 1 or model.config.transformer_impl == "transformer_engine":
        return False
    return groups.hardware.captures_graphs(with_collectives=groups.tp_cp.size() > 1)


def padded_rows(count: int) -> int:
    """Round a number of rows up to one of 1, 2, 4, ..., 32, 48, 64, 96, 128, 192, ..."""
    power = power_of_two(count)
    if power > _FEW_ROWS and count <= power * 3 // 4:
        return power * 3 // 4
    return power


@cache
def _capture_stream() -> torch.cuda.Stream:
    """Return this rank's one stream for captures. cuBLAS keeps a workspace for each stream, for good."""
    return torch.cuda.Stream()


def _warm_up(run: Callable[[], Tensor]) -> tuple[Tensor, bool]:
    """Run a step eagerly on the stream of captures. Return its result, and whether the host waited for the GPU."""
    stream = _capture_stream()
    stream.wait_stream(torch.cuda.current_stream())
    mode = torch.cuda.get_sync_debug_mode()
    # An error in place of the warning would leave the other ranks waiting in the step's next collective.
    with warnings.catch_warnings(record=True) as caught, torch.cuda.stream(stream):
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            output = run()
        finally:
            torch.cuda.set_sync_debug_mode(mode)
    torch.cuda.current_stream().wait_stream(stream)
    return output, any(_WAIT_WARNING in str(warning.message) for warning in caught)


def _difference(found: Tensor, expected: Tensor) -> Tensor:
    """Return the largest relative error of any row. NaN counts as zero, so a broken model is not blamed on a graph."""
    found, expected = (x.flatten(1).float().nan_to_num(0, 0, 0) for x in (found, expected))
    return ((found - expected).norm(dim=1) / expected.norm(dim=1).clamp(min=1e-30)).max()


class _Graph:
    """A `_Graph` holds one captured step, with the tensors from which it reads and to which it writes."""

    output: Tensor  # which the next replay of any graph in the pool overwrites

    def __init__(self, step: Step, received: Tensor | None) -> None:
        self.step = Step(**{name: tensor.clone() for name, tensor in vars(step).items()})
        self.received = None if received is None else received.clone()
        self.graph = torch.cuda.CUDAGraph()

    def capture(self, stage: Stage, caches: Caches, pool: tuple[int, int]) -> None:
        """Record the step, which runs nothing."""
        stream = _capture_stream()
        status.mark()  # a capture first waits for the GPU
        # In the default mode, the watchdog's thread would end the capture when it polls an event.
        capturing = torch.cuda.graph(self.graph, pool, stream, capture_error_mode="thread_local")  # type: ignore[arg-type]
        with torch.cuda.stream(stream), capturing:  # by itself, a failed capture would stay on its stream
            self.output = stage.step(self.step, caches, self.received)

    def replay(self, step: Step, received: Tensor | None) -> Tensor:
        for name, tensor in vars(step).items():
            getattr(self.step, name).copy_(tensor)
        if self.received is not None and received is not None:
            self.received.copy_(received)
        self.graph.replay()
        return self.output


class StepGraphs:
    """`StepGraphs` runs a rank's decoding steps on one cache: from graphs where it may, and otherwise eagerly."""

    def __init__(self, model: Model, caches: Caches, states: Sequence[Tensor], record: GraphRecord) -> None:
        """Take the `caches`, and among them the `states` that are held in slots, which a step must not update twice."""
        self.groups = model.groups
        self.caches = caches
        self.states = states
        self.record = record
        self.limit = next(LIMITS[name] for name, dtype in DTYPES.items() if dtype == model.dtype)
        self.pool = torch.cuda.graph_pool_handle()
        self.graphs: dict[tuple[Stage, int], _Graph] = {}
        self.uses: Counter[tuple[Stage, int]] = Counter()

    def close(self) -> None:
        """Drop the graphs. They hold memory, and NCCL cannot shut down while one of them holds its collectives."""
        for graph in self.graphs.values():
            graph.graph.reset()
        self.graphs.clear()

    def _highest(self, value: float) -> float:
        """Return the highest value among the ranks that share a step, since all of them must replay it or none."""
        if self.groups.tp_cp.size() == 1:
            return value
        found = torch.tensor([value], device=self.groups.device)
        dist.all_reduce(found, dist.ReduceOp.MAX, self.groups.tp_cp)
        status.mark()
        return found.item()

    def _give_up(self, fault: str) -> None:
        self.record.obstacle = fault
        self.close()
        progress.warn(f"{fault}, so generation goes on without CUDA graphs, which is slower")

    def _capture(self, graph: _Graph, stage: Stage) -> None:
        cause = None
        try:
            graph.capture(stage, self.caches, self.pool)
        except RuntimeError as error:  # running out of memory too, since an eager step needs no pool
            cause = " ".join(str(error).split())[:300]
        if self._highest(float(cause is not None)):
            self.record.error = math.inf
            self._give_up(f"a step could not be captured ({cause or 'on another rank'})")

    def _tried(
        self, run: Callable[[Step, Tensor | None], Tensor], step: Step, received: Tensor | None
    ) -> list[Tensor]:
        """Return a step's output and the states that it leaves, and put the states back as they were.

        Only the first rows use their own slots, so that little is copied. Keys and values need no undoing, since the
        real step writes the same places again before it reads them.
        """
        own = step.slots[:_TRIED_SLOTS]
        touched = torch.cat([own, own.new_zeros(1)])
        before = [state[touched] for state in self.states]
        slots = torch.cat([own, torch.zeros_like(step.slots[_TRIED_SLOTS:])])
        results = [run(replace(step, slots=slots), received).clone()]
        for state, saved in zip(self.states, before, strict=True):
            results.append(state[own[:1]])  # of a row that is never padding
            state[touched] = saved
        return results

    def _compare(self, graph: _Graph, stage: Stage, step: Step, received: Tensor | None) -> None:
        # The graph goes first, or it could read the keys that the eager step wrote.
        found = self._tried(graph.replay, step, received)
        expected = self._tried(lambda step, received: stage.step(step, self.caches, received), step, received)
        errors = torch.stack([_difference(*pair) for pair in zip(found, expected, strict=True)])
        status.mark()
        error = self._highest(errors.max().nan_to_num(math.inf).item())
        self.record.error = max(self.record.error, error)
        if error > self.limit:
            self._give_up(f"a CUDA graph's result is {error:.1e} off the eager step's")

    def run(self, stage: Stage, step: Step, received: Tensor | None) -> Tensor:
        """Return `stage.step`, in a tensor that the next call may overwrite."""
        record = self.record
        eagerly = partial(stage.step, step, self.caches, received)
        key = stage, len(step.tokens)
        self.uses[key] += 1
        if record.obstacle or self.uses[key] < _EAGER_STEPS:
            return eagerly()
        if self.uses[key] == _EAGER_STEPS:
            output, has_waited = _warm_up(eagerly)
            if self._highest(float(has_waited)):  # as a loop over the experts does
                record.obstacle = WAITS
                self.close()
            else:
                # It is captured on this step's inputs and compared on the next one's, so a stale input shows.
                self.graphs[key] = _Graph(step, received)
            return output

        graph = self.graphs[key]
        is_new = self.uses[key] == _EAGER_STEPS + 1
        if is_new:
            self._capture(graph, stage)
        if not record.obstacle and (is_new or record.compares_every_replay):
            self._compare(graph, stage, step, received)
        if record.obstacle:
            return eagerly()
        record.replays += 1
        return graph.replay(step, received)
