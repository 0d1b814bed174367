"""The rules that the real kernel sets for its arguments, with the arithmetic of Transformers' plain form."""

from itertools import pairwise

import torch

from megatron_ext.families.hybrid import plain_form


def chunk_gated_delta_rule(
    q,
    k,
    v,
    g,
    beta,
    initial_state=None,
    output_final_state=False,
    use_qk_l2norm_in_kernel=False,
    cu_seqlens=None,
    cu_seqlens_cpu=None,
):
    from transformers.models.qwen3_5.modeling_qwen3_5 import torch_chunk_gated_delta_rule

    assert all(x.is_cuda for x in (q, k, v, g, beta)), "its kernels take only a GPU's tensors"
    assert len(q) == 1 and q.shape == k.shape and g.shape == beta.shape == v.shape[:3]
    assert q.dtype == k.dtype == v.dtype and cu_seqlens.is_cuda and not cu_seqlens_cpu.is_cuda
    shape = len(cu_seqlens) - 1, v.shape[2], k.shape[3], v.shape[3]
    assert initial_state is None or (initial_state.shape, initial_state.dtype) == (shape, torch.float32)
    q, k = (x.repeat_interleave(v.shape[2] // x.shape[2], 2) for x in (q, k))
    results = []
    for number, (start, stop) in enumerate(pairwise(cu_seqlens_cpu.tolist())):
        results.append(
            plain_form(torch_chunk_gated_delta_rule)(
                *(x[:, start:stop] for x in (q, k, v, g, beta)),
                initial_state=None if initial_state is None else initial_state[number, None],
                output_final_state=output_final_state,
                use_qk_l2norm_in_kernel=use_qk_l2norm_in_kernel,
            )
        )
    outputs, states = zip(*results, strict=True)
    return torch.cat(outputs, 1), torch.cat(states)
