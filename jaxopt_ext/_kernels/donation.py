"""The warning for a step that must copy its tables, since they are not donated."""

import math
import warnings
from collections import Counter
from collections.abc import Iterable

from jax.core import ShapedArray
from jax.interpreters import mlir

from jaxopt_ext._core.jax_internals import first_time_in_program, program_signature

# Copying less takes under a millisecond.
LARGE_BYTES = 2**23


def warn_if_copied(ctx: mlir.LoweringRuleContext, written: Iterable[ShapedArray]) -> None:
    """`written` are the arrays of which a step changes only some rows.

    Lowering does not tell which argument an operand is, so arguments are matched by size.
    """
    axes = ctx.module_context.axis_context
    shards = axes.mesh.size if isinstance(axes, mlir.SPMDAxisContext) else 1
    arguments, donated, results = program_signature(ctx.module_context)
    copied = (Counter(arguments) & Counter(results)) - Counter(donated)
    for array in written:
        if not isinstance(array.size, int) or not array.size:  # Symbolic, or empty.
            continue
        for (shape, element_type), count in copied.items():
            size = math.prod(shape)
            holds_it = size % array.size == 0 and size <= shards * array.size
            is_alike = holds_it and element_type == mlir.dtype_to_ir_type(array.dtype)
            nbytes = size * array.dtype.itemsize
            if is_alike and nbytes >= LARGE_BYTES:
                if first_time_in_program(ctx.module_context, warn_if_copied):
                    warnings.warn(_message(shape, count * nbytes), stacklevel=2)
                return


def _message(shape: tuple[int, ...], nbytes: int) -> str:
    return (
        f"A table of shape {list(shape)}, or its state, is not donated, so every step copies "
        f"{nbytes / 1e6:,.0f} MB. Run the step under jx.jit, with the table and any "
        "optimizer state in donate_argnums. jx.explain names the arguments that are copied."
    )
