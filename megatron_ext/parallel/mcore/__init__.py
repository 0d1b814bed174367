"""Every name used from megatron-core, and every difference between its releases (0.16 to 0.21)."""

import inspect
import logging
import warnings
from functools import partial
from typing import Any

# It warns about each optional accelerator that is missing, on import and again on use.
warnings.filterwarnings("ignore", module=r"megatron\..*")
warnings.filterwarnings("ignore", message=r"`torch\.distributed\.\w+` is deprecated")  # its calls, not ours
logging.getLogger("megatron").setLevel(logging.ERROR)

with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    from megatron.core import __version__, parallel_state, tensor_parallel
    from megatron.core.distributed import (
        DistributedDataParallel,
        DistributedDataParallelConfig,
        finalize_model_grads,
        param_and_grad_buffer,
    )
    from megatron.core.enums import ModelType
    from megatron.core.extensions import transformer_engine
    from megatron.core.models.common.language_module.language_module import LanguageModule
    from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
    from megatron.core.optimizer.distrib_optimizer import DistributedOptimizer
    from megatron.core.pipeline_parallel import p2p_communication
    from megatron.core.pipeline_parallel.p2p_communication import P2PCommunicator
    from megatron.core.pipeline_parallel.schedules import get_forward_backward_func, get_schedule_table
    from megatron.core.process_groups_config import ProcessGroupCollection
    from megatron.core.transformer.attention import SelfAttention, SelfAttentionSubmodules
    from megatron.core.transformer.enums import AttnMaskType
    from megatron.core.transformer.identity_op import IdentityOp
    from megatron.core.transformer.mlp import MLP, MLPSubmodules
    from megatron.core.transformer.spec_utils import ModuleSpec
    from megatron.core.transformer.transformer_block import TransformerBlock, TransformerBlockSubmodules
    from megatron.core.transformer.transformer_config import TransformerConfig
    from megatron.core.transformer.transformer_layer import TransformerLayer, TransformerLayerSubmodules

__all__ = [
    "MLP",
    "AttnMaskType",
    "DistributedDataParallel",
    "DistributedDataParallelConfig",
    "DistributedOptimizer",
    "IdentityOp",
    "LanguageModule",
    "MLPSubmodules",
    "ModelType",
    "ModuleSpec",
    "OptimizerConfig",
    "P2PCommunicator",
    "ProcessGroupCollection",
    "SelfAttention",
    "SelfAttentionSubmodules",
    "TransformerBlock",
    "TransformerBlockSubmodules",
    "TransformerConfig",
    "TransformerLayer",
    "TransformerLayerSubmodules",
    "__version__",
    "finalize_model_grads",
    "get_forward_backward_func",
    "get_megatron_optimizer",
    "get_schedule_table",
    "mlp_spec",
    "optimizer_shard",
    "p2p_communication",
    "parallel_state",
    "param_and_grad_buffer",
    "replace_private",
    "tensor_parallel",
    "transformer_engine",
]


def replace_private(owner: Any, name: str, replacement: Any) -> None:
    """If a release renames the original, this fails, where an assignment would do nothing."""
    assert hasattr(owner, name), f"megatron-core {__version__} has no {name}"
    setattr(owner, name, replacement)


def mlp_spec(mlp: Any, submodules: MLPSubmodules, tp_group: Any) -> Any:
    """From 0.18 a layer takes its MLP as a builder; before, as a spec."""
    if inspect.ismethod(getattr(mlp, "as_mlp_submodule", None)):
        return partial(mlp.as_mlp_submodule, submodules=submodules)
    return ModuleSpec(module=mlp, submodules=submodules, params={"tp_group": tp_group})


def optimizer_shard(optimizer: Any, parameter: Any) -> tuple[Any, slice] | None:
    """The fp32 tensor that this rank updates for `parameter`, and which flat elements it stands for."""
    if not isinstance(optimizer, DistributedOptimizer):
        return getattr(parameter, "main_param", parameter), slice(0, parameter.numel())
    if parameter not in optimizer.model_param_group_index_map:
        return None
    group, index = optimizer.model_param_group_index_map[parameter]
    owned = optimizer._get_model_param_range_map(parameter)["param"]
    return optimizer.optimizer.param_groups[group]["params"][index], slice(owned.start, owned.end)
