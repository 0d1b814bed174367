"""Variable-length attention through torch's `varlen_attn`.

That runs FlashAttention 2, or 3 once it is activated. Recent releases of torch take cuDNN instead where it is
faster and right: on Hopper and Blackwell, when queries and keys are given the very same bounds.
"""

import inspect

from torch import Tensor
from torch.nn.attention.varlen import varlen_attn

from megatron_ext.kernels.geometry import VarlenIndex

# torch 2.11 takes fewer KV heads than query heads without being told.
_GROUPED = {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen_attn).parameters else {}


def accepts(heads: Tensor) -> bool:
    """The last axis is head_dim, which the variable-length kernel does not pad."""
    return heads.element_size() == 2 and heads.shape[-1] % 8 == 0 and heads.shape[-1] <= 256


def attend(
    query: Tensor, key: Tensor, value: Tensor, index: VarlenIndex, *, causal: bool, window: int | None = None
) -> Tensor:
    """All are [rows, heads, head_dim]. With more keys than queries, a segment's last query sees its last key."""
    sizes = index.query_bounds, index.key_bounds, index.longest_query, index.longest_key
    reach = (window - 1 if window else -1, 0 if causal else -1)  # keys before and after the query's own
    out = varlen_attn(query, key, value, *sizes, window_size=reach, **_GROUPED)  # type: ignore[arg-type]
    assert isinstance(out, Tensor)
    return out
