"""The operations of Gated DeltaNet, in plain PyTorch."""

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_ext.kernels.delta_rule import DeltaInputs, chunked_delta_rule
from megatron_ext.kernels.reference.dense import DenseReference
from megatron_ext.kernels.runs import Round, Runs


class RecurrenceReference(DenseReference):
    """Defines the convolution and the delta rule, over conversations that may share a prefix."""

    def convolution(self, x: Tensor, weight: Tensor, runs: Runs) -> Tensor:
        """SiLU of a causal depthwise convolution, from x [tokens, channels] to the rows of `runs`.

        `weight` is [channels, width]. Each conversation is convolved as if it were alone.
        """
        tokens, starts = runs.spaced
        spaced = self.take_rows(F.pad(x, (0, 0, 1, 0)), tokens)
        image = spaced[None, :, None].permute(0, 3, 1, 2)  # one column, with its channels last in memory
        sums = F.conv2d(image, weight[:, None, :, None], groups=len(weight))
        return F.silu(sums.permute(0, 2, 3, 1).reshape(-1, len(weight)).index_select(0, starts))

    def delta_rule(self, inputs: DeltaInputs, state: Tensor | None, runs: Round) -> tuple[Tensor, Tensor]:
        """The gated delta rule over one round: outputs like the values, and each run's last state.

        States are [runs, value heads, key width, value width] in fp32. None stands for zeros.
        """
        return chunked_delta_rule(inputs, state, runs)

    def branching_delta_rule(self, inputs: DeltaInputs, runs: Runs) -> Tensor:
        """Over all rounds. A prefix runs once, and gets the gradient of every branch that starts from its state."""
        sizes = [sum(own.lengths) for own in runs.rounds]
        outputs = []
        state = None
        for own, *pieces in zip(runs.rounds, *(x.split(sizes) for x in inputs), strict=True):
            if state is not None and own.parents is not None:
                state = self.take_rows(state, own.parents)
            output, state = self.delta_rule(DeltaInputs(*pieces), state, own)
            outputs.append(output)
        return torch.cat(outputs).index_select(0, runs.rows)  # in the order of the tokens
