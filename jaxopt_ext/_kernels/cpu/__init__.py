"""The native backend, which prints a step's formula as C and calls it through XLA's FFI.

XLA runs a step on rows as separate passes: a sort, a sum of repeats, gathers, arithmetic and
scatters. The C does all but the sort in one pass, in place, while it prefetches the next rows.

1. `expressions.py` turns the formula, traced on one element, into C expressions. Each knows whether
   it changes with the element, only with the row, or only with the step.
2. `layout.py` chooses how to walk over a leaf. For large work it compiles the width in, so that a
   row is a few registers, and its update is straight-line code.
3. `loops.py` prints the expressions as loops over a block of rows.
4. `program.py` joins those loops with `runtime/`: fixed C that sums the repeats of each id, cuts
   the leaf into blocks, and shares them among XLA's threads.
5. `compiler.py` builds the libraries with the machine's C compiler, and `cache.py` keeps them.
6. `call.py` passes the arrays of many leaves to a library in one call.

Two smaller programs stand beside that one: `sort.py` sorts the ids, and `pool.py` sums bags of
rows. The order of every sum depends only on the ids, so the bits do not depend on the threads.
"""

import contextlib
import warnings
from functools import partial

from jax import Array
from jax.typing import DTypeLike

from jaxopt_ext._kernels import shards
from jaxopt_ext._kernels.cpu import call, compiler, pool, sort
from jaxopt_ext._kernels.cpu.expressions import Unprintable
from jaxopt_ext._kernels.cpu.layout import line_axes
from jaxopt_ext._kernels.cpu.program import program_for
from jaxopt_ext._kernels.leaf import Bags, Job, Leaf, Result, group_by, run_in_groups
from jaxopt_ext._kernels.lowering import Target
from jaxopt_ext._rules.formula import Scalars, dependence

LEAVES_PER_CALL = 32  # XLA's compile time grows with the square of their number.

_warned: set[compiler.Command] = set()


def refusals(job: Job, target: Target, scalars: Scalars, leaves: list[Leaf]) -> list[str | None]:
    reasons = [
        _why_slower(job, target, scalars, leaf) or _why_unable(job, target, scalars, leaf)
        for leaf in leaves
    ]
    pairs = list(zip(reasons, leaves, strict=True))
    _build_side_by_side(job, scalars, [leaf for reason, leaf in pairs if not reason])
    return [reason or _why_not_compiled(job, scalars, leaf) for reason, leaf in pairs]


def run(job: Job, target: Target, scalars: Scalars, leaves: list[Leaf]) -> list[Result]:
    command = compiler.find()
    assert command is not None

    def one_call(group: list[Leaf]) -> list[Result]:
        program = program_for(job, scalars, group[0])
        name = compiler.target_name(command, program.source)
        step = partial(call.step, job, program, call.by_xla(name), partial(_sorted, command))
        return shards.step(job, step, scalars, group)

    calls = [
        group[start : start + LEAVES_PER_CALL]
        for group in group_by(lambda i: program_for(job, scalars, leaves[i]), range(len(leaves)))
        for start in range(0, len(group), LEAVES_PER_CALL)
    ]
    return list(run_in_groups(one_call, leaves, calls).values())


def bag_sums(bags: Bags, dtype: DTypeLike, squared: bool) -> Array | None:
    """Returns the sums of `bags`, or their squared norm, or None if XLA has to compute that."""
    command = compiler.find()
    if command is None or bags.rows.ids.size >= 2**31:
        return None
    source = pool.source_for(bags, dtype, squared)
    try:
        name = compiler.target_name(command, source)
        return pool.call(call.by_xla(name), partial(_sorted, command), bags, dtype, squared)
    except compiler.CompilerFailed as error:
        _warn_once(command, error)
        return None


def target_name(source: str) -> str | None:
    """Builds `source`, and returns the name by which XLA calls it, or None if that fails."""
    command = compiler.find()
    if command is None:
        return None
    try:
        return compiler.target_name(command, source)
    except compiler.CompilerFailed as error:
        _warn_once(command, error)
        return None


def _sorted(command: compiler.Command, ids: Array, num_rows: int) -> Array:
    return sort.call(compiler.target_name(command, sort.SOURCE), ids, num_rows)


def _sources_for(job: Job, scalars: Scalars, leaf: Leaf) -> list[str]:
    source = program_for(job, scalars, leaf).source
    return [source] if leaf.ids is None else [source, sort.SOURCE]


def _build_side_by_side(job: Job, scalars: Scalars, leaves: list[Leaf]) -> None:
    sources = []
    for leaf in leaves:
        with contextlib.suppress(Unprintable):  # `_why_not_compiled` gives the reason.
            sources += _sources_for(job, scalars, leaf)
    if command := compiler.find():
        compiler.build(command, sources)


def _why_slower(job: Job, target: Target, scalars: Scalars, leaf: Leaf) -> str | None:
    """Returns why XLA is the better default for this leaf, unless the user has made the choice."""
    if job.implementation is not None:
        return None
    if target.batched:
        return "under vmap it would copy each table"
    is_dense_update = job.returns_dense_update(scalars, leaf)
    # If slots depend on each other, XLA cannot fuse the rule, and stores more than the update.
    if is_dense_update and not dependence(job.formula.rule, scalars.rule).mixes_slots:
        return "a kernel would store the dense update, which XLA fuses into apply_updates"
    return None


def _why_unable(job: Job, target: Target, scalars: Scalars, leaf: Leaf) -> str | None:
    if target.platform != "cpu":
        return "it runs only on a CPU"
    if target.exported:
        return "an exported program cannot carry its library"
    if reason := shards.refusal(job, target, scalars, leaf):
        return reason
    ndim = len(leaf.shape)
    if job.formula.rule.group_axes(ndim) not in ((), line_axes(job, ndim)):
        return "it has row slots, and groups that are not rows"
    if leaf.salt is not None and shards.shard_shape(job, leaf)[1:] != leaf.shape[1:]:
        return "it is rounded stochastically, and its columns are split over devices"
    if leaf.ids is not None and leaf.ids.size >= 2**31:
        return "it has 2**31 ids or more"
    return None


def _why_not_compiled(job: Job, scalars: Scalars, leaf: Leaf) -> str | None:
    """Builds the leaf's library, and returns the reason if that fails."""
    command = compiler.find()
    if command is None:
        return "no C compiler was found ($CC, or else cc)"
    try:
        for source in _sources_for(job, scalars, leaf):
            compiler.target_name(command, source)
    except Unprintable as error:
        return str(error)
    except compiler.CompilerFailed as error:
        if job.implementation is None:
            _warn_once(command, error)
        return f"the C compiler failed: {error}"
    return None


def _warn_once(command: compiler.Command, error: compiler.CompilerFailed) -> None:
    if command not in _warned:
        _warned.add(command)
        warnings.warn(
            "jaxopt_ext could not build its native kernel, so XLA runs instead, with the same "
            f"results but more slowly. Set CC to a working GCC or Clang. {error}",
            stacklevel=2,
        )
