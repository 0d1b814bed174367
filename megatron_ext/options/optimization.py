"""Options of the optimizer and its schedule."""

from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from megatron_ext.options.base import Options

Fraction = Annotated[float, Field(ge=0, lt=1)]


class OptimizerOptions(Options):
    """Optimization."""

    steps: PositiveInt | None = None
    """Optimizer steps in the whole run."""
    epochs: PositiveFloat | None = None
    """Passes over the data (default: 1, unless --steps is given)."""
    global_batch_size: PositiveInt = 32
    """Samples or pairs in a step. An epoch's last step takes what is left."""
    gradient_accumulation: PositiveInt | None = None
    """Sets the global batch size to this x --micro-batch-size x the DP replicas."""
    lr: NonNegativeFloat | None = None
    """Peak learning rate (default: 1e-5, or 1e-6 for DPO; ten times that with LoRA)."""
    tower_lr: NonNegativeFloat | None = None
    """The peak learning rate of the vision and audio encoders (default: --lr)."""
    projector_lr: NonNegativeFloat | None = None
    """The peak learning rate of the projector (default: --lr)."""
    lr_schedule: Literal["constant", "cosine", "linear"] = "cosine"
    """How the rate falls after warm-up."""
    min_lr: NonNegativeFloat = 0.0
    """The rate that the schedule falls to."""
    warmup_steps: NonNegativeInt = 0
    """Steps over which the rate rises to its peak."""
    warmup_ratio: Annotated[float, Field(ge=0, le=1)] | None = None
    """The warm-up as a share of the run's steps, rounded up."""
    weight_decay: NonNegativeFloat = 0.0
    """AdamW's decay, which spares biases and norms (default: none)."""
    adam_beta1: Fraction = 0.9
    """AdamW's first-moment decay."""
    adam_beta2: Fraction = 0.95
    """AdamW's second-moment decay."""
    adam_eps: PositiveFloat = 1e-8
    """AdamW's epsilon."""
    clip_grad: NonNegativeFloat = 1.0
    """Largest gradient norm; 0 turns clipping off."""
    dtype: Literal["fp32", "bf16", "fp16"] | None = None
    """Of weights and activations (default: bf16 on CUDA, fp32 on a CPU). Master weights are always fp32."""
    optimizer: Literal["torch", "apex"] = "torch"
    """Whose fused AdamW to use."""
    transformer_engine: bool = False
    """Use Transformer Engine's linear layers."""
    fp8: bool = False
    """Run those layers' matmuls in FP8."""
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    """Decides the sample order, a new adapter and its dropout (default: 0)."""
    shuffle: bool = True
    """Shuffle each epoch."""

    @model_validator(mode="after")
    def _check_optimization(self) -> Self:
        if self.steps:
            self.refuse_changed("epochs", because="beside --steps")
        if self.lr_schedule == "constant":
            self.refuse_changed("min_lr", because="with --lr-schedule constant")
        if not self.transformer_engine:
            self.refuse_changed("fp8", because="without --transformer-engine")
        return self
