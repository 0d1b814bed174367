"""What the tests' fork server imports, so that each of hundreds of ranks need not."""

import gc
from contextlib import suppress
from importlib import import_module

for module in (
    "tests.ranks",
    "tests.checkpoint.stock",
    "megatron.core.transformer.moe.moe_layer",  # a layer imports these as it is built
    "megatron.core.transformer.moe.experts",
    "pandas",  # pyarrow imports it, if it is there
    "tests.pretend_gpu",  # needs Triton
):
    with suppress(ModuleNotFoundError):
        import_module(module)
gc.freeze()  # or a rank's first collection would copy all of this
