"""megatron-core's all-to-all dispatcher, with our own local permutations.

Without Transformer Engine the stock ones make the host wait for each mask, cut the rows into a piece for each expert,
and add a token's results with atomics, in no fixed order. Ours sort on the device and only gather. The exchange of
counts, the one wait for them and the all-to-alls are the stock ones. With EP 1 there is no wait.
"""

import torch
from torch import Tensor

from megatron_ext.kernels.experts import Shuffle
from megatron_ext.parallel import status
from megatron_ext.parallel.mcore import MoEAlltoAllTokenDispatcher


class Dispatcher(MoEAlltoAllTokenDispatcher):
    """It takes the router's choices as [tokens, chosen], where the stock one takes [tokens, experts]."""

    def dispatch_preprocess(self, x: Tensor, chosen: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        """A row and a weight for each choice, in the order of the experts, and so of their ranks."""
        self.hidden_shape = x.shape
        is_chosen = chosen.new_zeros(len(chosen), self.num_experts, dtype=torch.bool).scatter_(
            1, chosen, True
        )
        self.counts = self.preprocess(is_chosen)  # [own experts]
        self.arrival = None
        if self.ep_size > 1:
            if self.num_local_experts > 1:  # rows will arrive by rank, and within that by expert
                self.arrival = self.num_global_tokens_per_local_expert
            # This only starts the copy of the splits to the host. `token_dispatch` waits for it.
            self.tokens_per_expert = self._maybe_dtoh_and_synchronize("before_permutation_1")
        self.by_expert = Shuffle.sorting(chosen)
        return self.by_expert.spread(x.flatten(0, 1)), self.by_expert.reorder(weights.flatten())

    def token_dispatch(self, rows: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        if self.ep_size == 1:
            return rows, weights
        status.mark()
        return super().token_dispatch(rows, weights)

    def dispatch_postprocess(self, rows: Tensor, weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Each of this rank's experts' rows in turn, how many each has, and their weights."""
        self.by_own_expert = None
        if self.arrival is None:
            return rows, self.counts, weights
        runs = torch.repeat_interleave(self.arrival.flatten(), output_size=len(rows))
        self.by_own_expert = Shuffle.sorting(runs[:, None] % self.num_local_experts)
        return self.by_own_expert.spread(rows), self.counts, self.by_own_expert.reorder(weights)

    def combine_preprocess(self, rows: Tensor) -> Tensor:
        return rows if self.by_own_expert is None else self.by_own_expert.collect(rows)

    def combine_postprocess(self, rows: Tensor) -> Tensor:
        return self.by_expert.collect(rows).view(self.hidden_shape)
