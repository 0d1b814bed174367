"""Move the passes of generation through the pipeline, so that every rank has one to work on.

The pipeline's ranks form a ring with one place for a pass on each. In a turn, each rank runs its pass through one stage
and hands it on. A pass goes round once for each virtual stage, and its place then takes a new one. All ranks know every
pass, and do a turn's sends and its broadcast in one order, so no two can cross.
"""

from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_ext.generation.passes import Pass, Passes
from megatron_ext.generation.scheduler import Draft
from megatron_ext.parallel import status


@dataclass
class _Flight:
    work: Pass
    stage: int = 0  # that runs it next


class Ring:
    """A ring holds the passes that are in the pipeline, and what this rank has received for its next one."""

    def __init__(self, passes: Passes) -> None:
        self.passes = passes
        self.model = passes.model
        self.group = self.model.groups.pp
        self.last_stage = self.model.groups.layout.stages - 1
        self.flights: list[_Flight | None] = [None] * self.group.size()  # by the rank that runs each next
        self.received: Tensor | None = None

    @property
    def has_room(self) -> bool:
        return self.flights[0] is None

    def enter(self, work: Pass) -> None:
        self.flights[0] = _Flight(work)

    def _peer(self, offset: int) -> int:
        return dist.get_global_rank(self.group, (self.group.rank() + offset) % self.group.size())

    def _hand_on(self, output: Tensor | None) -> None:
        """Send this rank's output on, and receive its next input. Odd ranks receive first, so no ring stalls."""
        rank = self.group.rank()
        if output is not None and rank % 2 == 0:
            dist.send(output.contiguous(), self._peer(1), self.group)
        coming = self.flights[rank - 1]
        self.received = None
        if coming and coming.stage < self.last_stage:
            shape = self.passes.input_shape(coming.work, coming.stage + 1)
            self.received = torch.empty(shape, dtype=self.model.dtype, device=self.passes.device)
            dist.recv(self.received, self._peer(-1), self.group)
        if output is not None and rank % 2 == 1:
            dist.send(output.contiguous(), self._peer(1), self.group)

    def _share_tokens(self, drafts: list[Draft], drawn: Tensor | None) -> list[tuple[Draft, int, float]]:
        if drawn is None:
            drawn = torch.empty(2, len(drafts), dtype=torch.float64, device=self.passes.device)
        if self.group.size() > 1:
            dist.broadcast(drawn, group=self.group, group_src=self.group.size() - 1)
        status.mark()
        ids, log_probs = drawn.tolist()
        return list(zip(drafts, map(int, ids), log_probs, strict=True))

    def turn(self) -> list[tuple[Draft, int, float]]:
        """Move each pass on by a stage. Return the draft, token and log-prob of each row of the pass that ended."""
        own = self.flights[self.group.rank()]
        output = None
        if own:
            stage = self.model.stages[own.stage // self.group.size()]
            output = self.passes.run(own.work, stage, self.received)
        has_drawn = own is not None and own.stage == self.last_stage
        self._hand_on(None if has_drawn else output)

        *earlier, last = self.flights
        results = []
        if last and last.stage == self.last_stage:
            if last.work.drafts:
                results = self._share_tokens(last.work.drafts, output if has_drawn else None)
            last = None
        self.flights = [last, *earlier]
        for flight in filter(None, self.flights):
            flight.stage += 1
        return results
