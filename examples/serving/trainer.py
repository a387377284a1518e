"""Trains on ratings as they arrive, and publishes the rows whose int8 codes have changed.

The data is that of `examples/stream.py`. Each version is scored on the ratings that arrive before
the next one, both in int8 and as the float32 table that it was made from.
"""

import argparse
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxopt_ext as jx
from examples import stream
from examples.serving import exports
from examples.serving.exports import Export

CAPACITY, WIDTH, STEPS_IN_VERSION = 8192, 32, 25
INIT = jax.nn.initializers.normal(0.01)
TX = jx.adamw(0.01)


class Report(NamedTuple):
    last: Export
    evictions: int
    delta_bytes: float  # These two are means over the versions after the first.
    full_bytes: float
    auc_in_int8: float
    auc_in_float32: float


def logits_of(rows: Any) -> Any:
    """Takes a user's row and a film's, whose column 0 is a bias. It works in NumPy too."""
    user, film = rows[..., 0, :], rows[..., 1, :]
    return user[..., 0] + film[..., 0] + (user[..., 1:] * film[..., 1:]).sum(-1)


@jx.jit(donate_argnums=(0, 1, 2))
def train_step(vocab: Any, table: jax.Array, state: Any, keys: jax.Array, liked: jax.Array) -> Any:
    vocab, rows, fresh = vocab.assign(keys)
    table, state = jx.renew_rows(TX, state, table, fresh, INIT, jax.random.key(vocab.clock))

    def loss(table: jax.Array) -> jax.Array:
        return optax.sigmoid_binary_cross_entropy(logits_of(table[rows]), liked).mean()

    return vocab, *jx.step(TX, jax.grad(loss)(table), state, table)


def train(ratings: stream.Stream, folder: Path, capacity: int = CAPACITY) -> Report:
    vocab = jx.vocabulary(capacity)
    table = jnp.zeros((vocab.num_rows, WIDTH))
    state, published = TX.init(table), exports.empty(WIDTH)
    sizes, in_int8, in_float32 = [], [], []
    for version, start in enumerate(range(0, len(ratings.ids), STEPS_IN_VERSION)):
        end = start + STEPS_IN_VERSION
        for ids, liked in zip(ratings.ids[start:end], ratings.liked[start:end], strict=True):
            vocab, table, state = train_step(vocab, table, state, jx.split_keys(ids), liked)

        (keys, rows), weights = vocab.items(), np.array(table)
        export = exports.quantized(keys, weights[rows], weights[vocab.capacity])
        path = exports.path_of(folder, version)
        exports.write(path, exports.difference(published, export))
        published = export

        sizes.append((path.stat().st_size, sum(x.nbytes for x in export)))
        coming = ratings.ids[end : end + STEPS_IN_VERSION]
        in_int8.append(logits_of(exports.rows_for(export, coming)))
        in_float32.append(logits_of(weights[vocab.lookup(jx.split_keys(coming))]))

    liked = ratings.liked[STEPS_IN_VERSION:]
    aucs = (stream.auc(np.concatenate(x), liked) for x in (in_int8, in_float32))
    return Report(published, vocab.stats().evicted, *np.mean(sizes[1:], 0), *aucs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="a new one")
    folder = parser.parse_args().folder
    folder.mkdir()
    report = train(stream.load(seed=0), folder)
    print(f"{len(report.last.keys):,} keys, digest {exports.digest(report.last)}")
    print(f"{report.evictions:,} evictions")
    print(f"bytes: {report.delta_bytes:,.0f} a delta, {report.full_bytes:,.0f} a full export")
    print(f"AUC: {report.auc_in_int8:.4f} in int8, {report.auc_in_float32:.4f} in float32")


if __name__ == "__main__":
    main()
