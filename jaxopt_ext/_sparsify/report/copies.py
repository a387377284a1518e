"""The last stage of the audit, which finds the copies of tables that XLA has added."""

from collections.abc import Sequence
from typing import NamedTuple

import jax

from jaxopt_ext._sparsify.report.hlo import CompiledText
from jaxopt_ext._sparsify.report.reports import ONLY_COST, Report

_NOT_DONATED = (
    "It is not donated, so every call copies it. Pass the parameters and the optimizer's state in "
    "donate_argnums of jx.jit."
)
_DONATED = (
    "XLA copies it in every call, although it is donated. Return the donated arguments in the "
    "order in which you take them, and do not use or return their old values after the step."
)
_OLD_JAX = " If you already do, upgrade from jax 0.10."


class WrittenArgument(NamedTuple):
    """A large table, or a part of its state, of which the program writes only some rows."""

    position: int  # Among the leaves of the program's arguments.
    title: str
    operation: str  # It writes the rows, at `line`.
    line: str
    is_in_loop: bool


def reports_of_copies(
    compiled: jax.stages.Compiled, written: Sequence[WrittenArgument]
) -> dict[str, Report]:
    """Returns a report for each of those arguments that is copied, by its title."""
    text = compiled.as_text() if written else None
    if not text:
        return {}
    program = CompiledText(text)
    shardings = jax.tree.leaves(compiled.input_shardings, lambda x: x is None)
    donated = [x.donated for x in jax.tree.leaves(compiled.args_info)]
    # JAX drops the arguments that are not used, and puts tokens and constants before the others.
    arrays = zip(jax.tree.leaves(compiled.args_info, lambda x: x is None), shardings, strict=True)
    is_kept = [sharding is not None for array, sharding in arrays if array is not None]
    kept = [position for position, flag in enumerate(is_kept) if flag]
    numbers = {x: i for i, x in enumerate(kept, program.num_arguments - len(kept))}
    by_number = {numbers[x.position]: x for x in written if x.position in numbers}

    def report(argument: WrittenArgument) -> Report:
        cure = _DONATED + (_OLD_JAX if jax.__version_info__ < (0, 11) else "")
        is_donated = donated[argument.position]
        # One copy for a whole loop of steps may be what the user wants, to keep the old table.
        is_error = is_donated or not argument.is_in_loop
        cure = cure if is_donated else _NOT_DONATED
        return Report(argument.operation, argument.line, ONLY_COST, cure, False, is_error)

    return {by_number[i].title: report(by_number[i]) for i in sorted(program.copied(by_number))}
