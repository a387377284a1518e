"""A step costs its rows: ten times the table should cost nothing, ten times the ids ten times."""

import jaxopt_ext as jx
from benchmarks.ids import IDS, ROWS
from benchmarks.timing import Jitted, compare, race
from benchmarks.workloads import as_row_sparse, gradients, on_rows, on_table, through_update

OPTIMIZERS = {
    "sgd": jx.sgd(0.01, 0.9),
    **{
        name: getattr(jx, name)(0.01)
        for name in ("adam", "adamw", "adadelta", "adagrad", "ftrl", "group_ftrl")
    },
    "rowwise_adagrad": jx.rowwise_adagrad(0.01),
    "rowwise_adam": jx.rowwise_adam(0.01),
}


def ten_times_the_rows(name: str) -> None:
    tx, batches = OPTIMIZERS[name], gradients()
    runs = {rows: on_table(tx, batches, rows=rows) for rows in (10 * ROWS, ROWS)}
    for mode in ("step", "update"):
        if mode == "update":
            runs = {
                n: Jitted(on_rows(tx, through_update), r.carry, as_row_sparse(batches, n))
                for n, r in runs.items()
            }
        large, small = (run.temporary_bytes for run in runs.values())
        note = f"temporaries {large / 1e6:.1f} / {small / 1e6:.1f} MB"
        compare(f"10M rows / 1M: `{name}`, `{mode}`", *race(runs).values(), at_most=1.5, note=note)


def main() -> None:
    for name in OPTIMIZERS:
        ten_times_the_rows(name)
    runs = {n: on_table(jx.adam(0.01), gradients(rows=n), rows=n) for n in (10 * ROWS, ROWS)}
    compare("10M rows / 1M, with ids from all of each: `adam`", *race(runs).values())
    runs = {n: on_table(jx.adam(0.01), gradients(count=n)) for n in (10 * IDS, IDS)}
    compare("81,920 ids / 8,192: `adam`", *race(runs).values(), at_most=13)
