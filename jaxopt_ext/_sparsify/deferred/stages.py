"""What `trace`, `lower` and `compile` return for a `jx.jit` function.

JAX's own stages describe the flat program, with its extra operands and results. These wrap them,
and describe the arguments and results of the user's function instead.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from jaxopt_ext._core.trees import PyTree
from jaxopt_ext._sparsify.deferred.programs import Outputs, Program
from jaxopt_ext._sparsify.offload.programs import is_returned
from jaxopt_ext._sparsify.rewriter import Rewriter
from jaxopt_ext._sparsify.tracing import Skeleton


class Signature(NamedTuple):
    """What a stage knows about the call that it was traced for."""

    arguments: Skeleton
    has_nnx_objects: bool
    call: Callable[[Program, PyTree, PyTree], PyTree]  # Runs a compiled program on args and kwargs.
    rewriter: Rewriter


class _Stage:
    def __init__(self, stage: Any, program: Program, signature: Signature) -> None:
        self._stage, self._program, self._signature = stage, program, signature

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stage, name)

    @property
    def args_info(self) -> PyTree:
        return self._as_arguments(self._stage.args_info)

    @property
    def out_info(self) -> PyTree:
        return self._as_result(self._stage.out_info)

    def _as_arguments(self, flat: PyTree) -> PyTree:
        (operands, _), arguments = flat, self._signature.arguments
        return arguments.with_only(operands[: len(arguments.chosen)])

    def _as_result(self, outputs: Outputs) -> PyTree:
        results, _, info = self._program.outputs(outputs)
        leaves = [x.type if is_returned(x) else x for x in jax.tree.leaves(results, is_returned)]
        result = info.result.filled(info.structure.unflatten(leaves))
        return result[0] if self._signature.has_nnx_objects else result


class Traced(_Stage):
    def lower(self, **options: object) -> "Lowered":
        if "_private_parameters" in options:  # Only `jax.export` passes them.
            raise TypeError(
                "An exported function takes and gives plain arrays. Put jax.jit around this one: "
                "jax.export.export(jax.jit(fn))."
            )
        return Lowered(self._stage.lower(**options), self._program, self._signature)


class Lowered(_Stage):
    def compile(self, *args: object, **kwargs: object) -> "Compiled":
        compiled = self._stage.compile(*args, **kwargs)
        self._signature.rewriter.report_copies(self._stage, compiled, self._program.written)
        return Compiled(compiled, self._program._replace(run=compiled), self._signature)


class Compiled(_Stage):
    """As in JAX, it is called without the static arguments."""

    @property
    def input_shardings(self) -> PyTree:
        return self._as_arguments(self._stage.input_shardings)

    @property
    def output_shardings(self) -> PyTree:
        return self._as_result(self._stage.output_shardings)

    def __call__(self, *args: object, **kwargs: object) -> PyTree:
        return self._signature.call(self._program, args, kwargs)
