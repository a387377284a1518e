"""Row-sparse steps on a 1M x 64 table with 8,192 ids, against Optax, PyTorch and FBGEMM."""

import jax
import jax.numpy as jnp
import optax

import jaxopt_ext as jx
from benchmarks.ids import ROWS, WIDTH
from benchmarks.timing import Jitted, compare, race, report
from benchmarks.torch_peer import fastest_torch, torch_peer
from benchmarks.workloads import GRADIENT_BYTES, gradients, megabytes, on_scattered, on_table


def lazy_adam(kind: str) -> None:
    batches, dense = gradients(kind), optax.adam(0.01)
    runs = {
        "ours": on_table(jx.adam(0.01), batches),
        "catch_up": on_table(jx.adam(0.01, catch_up=True), batches),
        "optax": on_table(dense, batches, on_scattered(dense)),
    }
    with torch_peer("SparseAdam", kind) as torch:
        seconds = race(runs | torch)
    work, ours = f"lazy Adam, {kind} ids", seconds["ours"]
    compare(f"{work}: Optax / ours", seconds["optax"], ours, at_least=50)
    compare(f"{work}: `SparseAdam` / ours", fastest_torch(seconds), ours, at_least=3.5)
    temporaries = runs["ours"].temporary_bytes / GRADIENT_BYTES
    report(f"{work}: temporaries / gradient", temporaries, megabytes(runs["ours"]), at_most=4)
    compare(f"{work}: `catch_up` / plain", seconds["catch_up"], ours, at_most=1.2)


def adagrad() -> None:
    for work, tx, peer, target in (
        ("Adagrad: PyTorch", jx.adagrad(0.01), ("Adagrad", "uniform"), 3),
        ("row-wise Adagrad: FBGEMM", jx.rowwise_adagrad(0.01), ("FBGEMM",), 1.3),
    ):
        with torch_peer(*peer) as torch:
            seconds = race({"ours": on_table(tx, gradients())} | torch)
        compare(f"{work} / ours", fastest_torch(seconds), seconds["ours"], at_least=target)


def plain_sgd() -> None:
    bare = lambda table, batch: (table.at[batch[0]].add(-0.01 * batch[1]),)
    runs = {
        "ours": on_table(jx.sgd(0.01), gradients()),
        "bare": Jitted(bare, [jnp.ones((ROWS, WIDTH))], gradients()),
    }
    compare("plain SGD: ours / `table.at[ids].add`", *race(runs).values(), at_most=1.2)


def standard_mode() -> None:
    for name, ours, dense in (
        ("momentum", jx.sgd(0.01, 0.9, lazy=False), optax.sgd(0.01, 0.9)),
        ("Adam", jx.adam(0.01, lazy=False), optax.adam(0.01)),
    ):
        runs = {
            "optax": on_table(dense, gradients(), on_scattered(dense)),
            "ours": on_table(ours, gradients()),
        }
        work = f"`lazy=False` {name}: Optax / ours"
        compare(work, *race(runs).values(), at_least=2, note=megabytes(runs["ours"]))


def memory() -> None:
    run = on_table(
        jx.rowwise_adagrad(0.01, stochastic_rounding=True), gradients(), dtype=jnp.bfloat16
    )
    size = sum(x.nbytes for x in jax.tree.leaves(run.carry)) / (ROWS * WIDTH)
    report("bfloat16 table, row-wise Adagrad: bytes a parameter", size, megabytes(run))


def main() -> None:
    lazy_adam("uniform")
    lazy_adam("Zipf")
    adagrad()
    plain_sgd()
    standard_mode()
    memory()
