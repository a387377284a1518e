"""What is checked, in batches that each compile as one program."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxopt_ext as jx
from tests import reference
from tests.kernels import edges
from tests.kernels.models import models, scattered
from tests.kernels.programs import launches
from tests.training import MODES


class Check(NamedTuple):
    name: str
    program: Callable[[str | None], Any]  # From the implementation; it is traced.
    # Raises unless the results are right. If None, they must be those that XLA gives.
    judge: Callable[[Any], None] | None = None


Batch = list[Check]


def small(rehearse: bool) -> list[Batch]:
    """The edge cases, and a batch for each family of recordings."""
    names = ["standard"] if rehearse else edges.EDGES
    awkward = [Check(f"edge {name}", partial(edges.train, edges.EDGES[name])) for name in names]
    if not rehearse:
        awkward.append(Check("vmap", edges.batched))
    awkward.append(Check("a guard against overflow", _guarded_steps, _assert_guarded))
    cases = sorted(reference.CASES[-1:] if rehearse else reference.CASES, key=_family)
    families = [list(_recorded(own)) for _, own in itertools.groupby(cases, _family)]
    return [batch for batch in (*(awkward[i::4] for i in range(4)), *families) if batch]


def _guarded_steps(implementation: str | None) -> list[jax.Array]:
    """Three repeats overflow float16, and two do not. The guard reads the gradient in float32."""
    tx = jx.sgd(1e-3, implementation=implementation)

    @jx.jit
    def step(table: jax.Array, ids: jax.Array) -> jax.Array:
        grad = jax.grad(lambda table: (table[ids].astype(jnp.float32) * 3e4).sum())(table)
        is_finite = jnp.isfinite(optax.tree.norm(grad.astype(jnp.float32)))
        return jnp.where(is_finite, jx.step(tx, grad, tx.init(table), table)[0], table)

    batches = jax.lax.optimization_barrier([np.int32([7, 7, 7, 3]), np.int32([7, 7, 5, 3])])
    return [step(jnp.zeros((3000, 16), jnp.float16), ids) for ids in batches]


def _assert_guarded(tables: list[jax.Array]) -> None:
    skipped, taken = tables
    assert not skipped.any(), "an infinite gradient got past the guard"
    assert abs(taken[7, 0] + 60) < 0.1, "a finite gradient did not get past the guard"


def _family(case: reference.Case) -> str:
    return f"{case.framework} {case.recording['optimizer']}"


def _recorded(cases: Iterator[reference.Case]) -> Iterator[Check]:
    """Through `update` and through `step` in turn."""
    for case, mode in zip(cases, itertools.cycle(MODES)):
        program = partial(reference.trajectory, case, mode=mode)
        yield Check(
            f"{mode} {case.name}", program, lambda x, case=case: reference.compare(case, *x)
        )


def large(rehearse: bool) -> list[Batch]:
    """These need the card's memory to themselves."""
    rows, count = (64, 16) if rehearse else (10**7, 10**6)
    return [[Check("a table of 5 GB", partial(_large_table, rows, count))]]


def whole_steps(rehearse: bool) -> list[Batch]:
    """For the default, which also merges and takes norms. The slowest to compile comes first."""
    return [[Check(name, model.trained)] for name, model in reversed(models(rehearse).items())]


def _large_table(rows: int, count: int, implementation: str | None) -> jax.Array:
    """Its bytes are too many to count in 32 bits. In eighths, sums are exact in any order."""
    table = scattered(0, (rows, 128))
    ids = (scattered(1, (count,)) * (rows - 1)).astype(jnp.int32).at[: count // 4].set(rows - 1)
    grad = jx.RowSparse(ids, jnp.round(scattered(2, (count, 128)) * 16 - 8) / 8, rows)
    tx = jx.adam(0.1, implementation=implementation, catch_up=False)
    return jx.step(tx, grad, tx.init(table), table)[0]


def program(batch: Batch, implementation: str | None) -> Callable[[], list[Any]]:
    return lambda: [check.program(implementation) for check in batch]


def programs(batch: Batch, implementation: str | None) -> list[Callable[[], list[Any]]]:
    """Ours, and XLA's if any check of the batch is held against it."""
    rivals = ["xla"] if any(check.judge is None for check in batch) else []
    return [program(batch, x) for x in (implementation, *rivals)]


def outcomes(
    batch: Batch,
    implementation: str | None,
    needs_kernel: bool,
    once_compiled: Callable[[], None] = lambda: None,
) -> dict[str, str]:
    try:
        ours, *others = (jax.jit(fn).lower() for fn in programs(batch, implementation))
        assert launches(ours.as_text()) or not needs_kernel, "no kernel was chosen"
        compiled = [x.compile() for x in (ours, *others)]
        once_compiled()
        found, *rival = jax.block_until_ready([run() for run in compiled])
    except Exception as error:
        return dict.fromkeys((check.name for check in batch), described(error))
    verdicts = {}
    for i, check in enumerate(batch):
        try:
            check.judge(found[i]) if check.judge else _assert_agree(found[i], rival[0][i])
            verdicts[check.name] = "passed"
        except Exception as error:
            verdicts[check.name] = described(error)
    return verdicts


def described(error: Exception) -> str:
    return f"failed: {type(error).__name__}: {error}"[:2000]


def _assert_agree(found: Any, expected: Any) -> None:
    """On the device, since the arrays may be large. A GPU's roots are only approximate."""
    for x, y in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        worst = np.asarray(_excess(x, y))
        assert worst <= 0, f"off by {worst} more than is allowed, in an array of shape {x.shape}"


@jax.jit
def _excess(x: jax.Array, y: jax.Array) -> jax.Array:
    # A last bit may tip the rounding to 16 bits.
    spacing = jnp.finfo(x.dtype).eps if x.dtype.itemsize == 2 else 0
    x, y = x.astype(jnp.float32), y.astype(jnp.float32)
    return (abs(x - y) - (1e-4 + spacing) * abs(y) - 1e-5).max(initial=-1)
