"""The formula printed as C, compiled on this machine, and called through XLA's FFI.

program, expressions, stages, loops    the formula's C
runtime/                               the C around it: sorting, moving rows, threads
compiler, cache                        building it once
call                                   running it on leaves
pool                                   pooled lookups, and the norm of their gradient
"""

import warnings
from functools import partial

from jax import Array
from jax.typing import DTypeLike

from jaxopt_ext._kernels import shards
from jaxopt_ext._kernels.bags import Bags
from jaxopt_ext._kernels.cpu import call, compiler, pool
from jaxopt_ext._kernels.cpu.expressions import Unprintable
from jaxopt_ext._kernels.cpu.program import program_for
from jaxopt_ext._kernels.groups import alike, run_in_groups
from jaxopt_ext._kernels.leaf import Job, Leaf, Result, Target
from jaxopt_ext._rules.dependence import dependence
from jaxopt_ext._rules.formula import Scalars

LEAVES_PER_CALL = 32  # XLA's compile time grows with the square of their number.


class Native:
    name = "native"
    platform = "cpu"

    def refusals(
        self, job: Job, target: Target, scalars: Scalars, leaves: list[Leaf]
    ) -> list[str | None]:
        return [self._refusal(job, target, scalars, leaf) for leaf in leaves]

    def _refusal(self, job: Job, target: Target, scalars: Scalars, leaf: Leaf) -> str | None:
        if job.implementation is None and (reason := _drawback(job, target, scalars, leaf)):
            return reason
        reason = _obstacle(job, target, scalars, leaf)
        if reason:
            return reason
        command = compiler.find()
        if command is None:
            return "no C compiler was found ($CC, or else cc)"
        try:
            compiler.target_name(command, program_for(job, scalars, leaf).source)
        except Unprintable as error:
            return str(error)
        except compiler.CompilerFailed as error:
            if job.implementation is None:
                _warn_once(command, error)
            return f"the C compiler failed: {error}"
        return None

    def run(self, job: Job, target: Target, scalars: Scalars, leaves: list[Leaf]) -> list[Result]:
        command = compiler.find()
        assert command is not None

        def one_call(group: list[Leaf]) -> list[Result]:
            program = program_for(job, scalars, group[0])
            step = partial(call.step, job, program, compiler.target_name(command, program.source))
            return shards.step(job, step, scalars, group)

        calls = [
            group[start : start + LEAVES_PER_CALL]
            for group in alike(program_for(job, scalars, leaf) for leaf in leaves)
            for start in range(0, len(group), LEAVES_PER_CALL)
        ]
        return list(run_in_groups(one_call, leaves, calls).values())

    def pool(self, bags: Bags, dtype: DTypeLike, squared: bool) -> Array | None:
        """The sums of `bags`, or the sum of their squares. None where XLA has to take them."""
        command = compiler.find()
        if command is None or bags.rows.ids.size >= 2**31:
            return None
        try:
            target_name = compiler.target_name(command, pool.source_for(bags, dtype, squared))
        except compiler.CompilerFailed as error:
            _warn_once(command, error)
            return None
        return pool.call(target_name, bags, dtype, squared)


NATIVE = Native()


def _drawback(job: Job, target: Target, scalars: Scalars, leaf: Leaf) -> str | None:
    """Why it is not the default for a leaf that it may be able to serve."""
    if target.batched:
        return "under vmap it would copy each table"
    is_dense_update = not job.formula.applies and not job.skips_rows(scalars, leaf)
    # Where slots depend on each other, XLA stores even more.
    if is_dense_update and not dependence(job.formula.rule, scalars.rule).mixes_slots:
        return "a kernel would store the dense update, which XLA fuses into apply_updates"
    return None


def _obstacle(job: Job, target: Target, scalars: Scalars, leaf: Leaf) -> str | None:
    if target.platform != "cpu":
        return "it runs only on a CPU"
    if target.exported:
        return "an exported program cannot carry its library"
    reason = shards.refusal(job, target, scalars, leaf)
    if reason:
        return reason
    ndim = len(leaf.shape)
    if job.formula.rule.group_axes(ndim) not in ((), call.line_axes(job, ndim)):
        return "it has row slots, and groups that are not rows"
    if leaf.salt is not None and shards.shard_shape(job, leaf)[1:] != leaf.shape[1:]:
        return "it is rounded stochastically, and its rows are split over devices"
    if leaf.ids is not None and leaf.ids.size >= 2**31:
        return "it has 2**31 ids or more"
    return None


_warned: set[compiler.Command] = set()


def _warn_once(command: compiler.Command, error: compiler.CompilerFailed) -> None:
    if command not in _warned:
        _warned.add(command)
        warnings.warn(
            "jaxopt_ext could not build its native kernel, so XLA runs instead, with the same "
            f"results but more slowly. Set CC to a working GCC or Clang. {error}",
            stacklevel=2,
        )
