"""The last stage of the audit, which finds the copies of tables that XLA has added."""

from collections.abc import Sequence
from typing import NamedTuple

import jax

from jaxopt_ext._core.jax_internals import argument_names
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
    """A table, or a part of its state, of which the program writes only some rows."""

    position: int  # Among the arguments of the compiled function, which takes `*given`.
    title: str
    operation: str  # It writes the rows, at `line`.
    line: str
    is_in_loop: bool
    is_large: bool  # The copies of others are not worth looking for.


def reports_of_copies(
    lowered: jax.stages.Lowered, compiled: jax.stages.Compiled, written: Sequence[WrittenArgument]
) -> dict[str, Report]:
    """Returns a report for each of those arguments that is large and is copied, by its title."""
    by_name = {f"given[{x.position}]": x for x in written if x.is_large}
    text = compiled.as_text() if by_name else None
    if not text:
        return {}
    # JAX drops the arguments that are not used, and adds others, so they are matched by name.
    names = enumerate(argument_names(lowered))
    by_number = {number: by_name[name] for number, name in names if name in by_name}
    (arguments, _), program = lowered.args_info, CompiledText(text)

    def report(argument: WrittenArgument) -> Report:
        cure = _DONATED + (_OLD_JAX if jax.__version_info__ < (0, 11) else "")
        is_donated = arguments[argument.position].donated
        # One copy for a whole loop of steps may be what the user wants, to keep the old table.
        is_error = is_donated or not argument.is_in_loop
        cure = cure if is_donated else _NOT_DONATED
        return Report(argument.operation, argument.line, ONLY_COST, cure, False, is_error)

    return {by_number[i].title: report(by_number[i]) for i in sorted(program.copied(by_number))}
