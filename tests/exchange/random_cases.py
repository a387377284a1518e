"""Random sizes, meshes, lookups and ids. The arguments are the devices and a range of seeds."""

import sys

import numpy as np
from jax import P

import jaxopt_ext as jx
from tests.exchange import common
from tests.exchange.common import AUTO, EXPLICIT, Split, clipped, hard_ids, loss_of
from tests.sparsify.common import normal, training_step

SPLITS_OVER_TWO_AXES = [
    (P(("x", "y")), P(("x", "y"))),
    (P("x"), P(("x", "y"))),
    (P("y"), P("x")),
    (P(("y", "x")), P("x")),
    (P("x", "y"), P("x")),
]


def check_random_case(devices, seed):
    rng = np.random.default_rng(seed)

    def one_of(*choices):
        return choices[rng.integers(len(choices))]

    kind = one_of(AUTO, EXPLICIT)
    split = Split((kind,), (devices,))
    if devices % 4 == 0 and one_of(True, False):
        split = Split((kind, kind), (devices // 2, 2), *one_of(*SPLITS_OVER_TWO_AXES))
    num_rows, width = devices * int(np.exp(rng.uniform(2, 9))), one_of(2, 6, 16)
    shape = devices * int(rng.integers(1, 40)), int(rng.integers(1, 12))
    params = {"table": normal(num_rows, width), "head": normal(width, seed=1)}
    tx = one_of(clipped(common.adam()), jx.adagrad(0.1), clipped(jx.sgd(0.1, 0.9)))
    step = training_step(loss_of(one_of(common.rows, common.rows, common.bags)), tx)
    print(seed, split, num_rows, width, shape)
    common.train(split, step, tx, params, hard_ids(num_rows, shape, seed))


if __name__ == "__main__":
    devices, *seeds = map(int, sys.argv[1:])
    for seed in range(*seeds):
        check_random_case(devices, seed)
