"""Run Triton kernels in Triton's interpreter, which `conftest.py` switches on, and count their launches."""

import inspect
from dataclasses import replace
from functools import partial

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter

from megatron_ext.kernels.cuda import head_norm, norm, tiles
from tests.pretend_gpu import marks


def round_like_a_gpu():
    """Make the interpreter round to the nearest bf16, where it would truncate, and let it multiply bf16."""
    convert, dot = interpreter._convert_float, interpreter.InterpreterBuilder.create_dot

    def rounded(values, source, target, mode):
        if (source, target) == (tl.float32, tl.bfloat16):
            return torch.from_numpy(np.array(values)).bfloat16().view(torch.uint16).numpy()
        if (source, target) == (tl.bfloat16, tl.float32):
            return values.astype(np.uint32) << 16
        return convert(values, source, target, mode)

    def widened_dot(builder, a, b, *rest):
        return dot(builder, builder.cast_impl(a, tl.float32), builder.cast_impl(b, tl.float32), *rest)

    interpreter._convert_float = rounded
    interpreter.InterpreterBuilder.create_dot = widened_dot


def loop_to_computed_bounds():
    """Let Triton 3.6's interpreter run a `for` to a computed bound under NumPy 2.5. No `while` is pipelined."""
    patch = interpreter._patch_lang_tensor

    def with_index(tensor, scope):
        patch(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())

    interpreter._patch_lang_tensor = with_index


def skip_repeated_work():
    """Halve the interpreter's time by patching the language once per launch, and not checking for overflow."""
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=False)
    call, patch = interpreter.InterpretedFunction.__call__, interpreter._patch_lang
    patched = set()  # the modules for whose functions this launch has patched the language

    def launch_patch(kernel):
        patched.clear()
        patched.add(kernel.__module__)
        return patch(kernel)

    def device_patch(function):
        if function.__module__ not in patched:
            patched.add(function.__module__)
            patch(function)

    def device_call(function, *arguments, **keywords):
        outer, interpreter._patch_lang = interpreter._patch_lang, device_patch
        try:
            return call(function, *arguments, **keywords)
        finally:
            interpreter._patch_lang = outer

    interpreter._patch_lang = launch_patch
    interpreter.InterpretedFunction.__call__ = device_call


def _form(kernel, arguments):
    """Return what Triton compiles a kernel for: its constants, its absent tensors, and each dtype and alignment."""

    def specialised(parameter, value):
        if isinstance(value, torch.Tensor):
            return value.dtype, value.data_ptr() % 16 == 0
        return value if value is None or parameter.annotation is tl.constexpr else "any"

    parameters = inspect.signature(kernel.fn).parameters.values()
    return kernel.__name__, *map(specialised, parameters, arguments)


def install(tile_elements):
    run = interpreter.InterpretedFunction.run

    def quiet_run(kernel, *arguments, **keywords):
        with np.errstate(all="ignore"):
            return run(kernel, *arguments, **keywords)

    def checked(kernel, *arguments, **keywords):
        if not all(map(marks.on_gpu, marks.tensors_in(arguments, keywords))):
            marks.refuse("Triton is given a CPU tensor")
        marks.launch(f"triton {kernel.__name__}")
        with marks.unobserved():
            marks.compiled.add(_form(kernel, arguments))
            return marks.run(partial(quiet_run, kernel), arguments, keywords)

    def tile(columns, elements=None):
        """Return a tile that is no taller than a test's microbatch."""
        keywords = real_tile(columns, elements)
        return keywords | {"ROWS": min(keywords["ROWS"], 256)}

    interpreter.InterpretedFunction.run = checked
    round_like_a_gpu()
    loop_to_computed_bounds()
    skip_repeated_work()
    if tile_elements > tiles.ELEMENTS:  # two such tiles hold a test's microbatch, and the rest would be empty
        norm.TILES_PER_SUM = head_norm.TILES_PER_SUM = 2
    real_tile = tiles.tile
    tiles.tile = tile
    tiles.ELEMENTS = tile_elements
