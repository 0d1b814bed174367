"""The gated delta rule through flash-linear-attention, which is optional. Importing this module imports it."""

from fla.ops.gated_delta_rule import chunk_gated_delta_rule
from torch import Tensor

from megatron_ext.kernels.delta_rule import DeltaInputs
from megatron_ext.kernels.runs import Round


def delta_rule(inputs: DeltaInputs, state: Tensor | None, runs: Round) -> tuple[Tensor, Tensor]:
    """Gradients flow through the given states and the returned ones."""
    bounds, bounds_on_host = runs.bounds  # without the second, the host would wait for the first
    output, state = chunk_gated_delta_rule(
        *(x.unsqueeze(0) for x in inputs),
        initial_state=state,
        output_final_state=True,
        use_qk_l2norm_in_kernel=True,
        cu_seqlens=bounds,
        cu_seqlens_cpu=bounds_on_host,
    )
    return output.squeeze(0), state
