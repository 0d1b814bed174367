"""Stands in for `amp_C`, Apex's compiled extension."""

import torch


def multi_tensor_adam(_chunk, _flag, lists, lr, beta1, beta2, eps, step, decoupled, corrects_bias, decay):
    """The kernel walks raw memory, and takes every tensor's length from its gradient."""
    assert decoupled == corrects_bias == 1 and type(step) is int and type(lr) is float
    for tensors in zip(*lists, strict=True):
        assert all(own.is_cuda and own.is_contiguous() and own.dtype == torch.float32 for own in tensors)
        assert len({own.numel() for own in tensors}) == 1 and tensors[0].numel()
        gradient, weight, mean, square = (own.data.view(-1) for own in tensors)
        mean.mul_(beta1).add_(gradient, alpha=1 - beta1)
        square.mul_(beta2).addcmul_(gradient, gradient, value=1 - beta2)
        spread = (square / (1 - beta2**step)).sqrt() + eps
        weight.sub_(mean / (1 - beta1**step) / spread + decay * weight, alpha=lr)


def _unused(*_):
    raise NotImplementedError("this kernel of amp_C has no stand-in")


# Apex and megatron-core look these up.
multi_tensor_adam_capturable = multi_tensor_adam_capturable_master = _unused
multi_tensor_scale = multi_tensor_l2norm = _unused
