"""Trains a small byte-level transformer whose parameters are nearly all in tables.

Each position looks up its last two and its last three bytes in hashed tables of a million rows, and
each layer has a table of its own for the last two. Muon trains the matrices, and Adam the rest. The
text is the source of Python's standard library. `--optax` trains the same model with dense Optax.
"""

import argparse
import sysconfig
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import serialization

import jaxopt_ext as jx

BATCH, LENGTH, HEADS = 8, 128, 4
LOG_EVERY, EVALUATE_EVERY, SAVE_EVERY = 20, 100, 200
COMPUTE = jnp.bfloat16
_MULTIPLIER = np.uint32(0x9E3779B1)


class Sizes(NamedTuple):
    rows: int = 1_000_000
    rows_in_a_layer: int = 65_536
    row_width: int = 32
    layers: int = 4
    width: int = 128


def hashed_ngrams(text: jax.Array, n: int, rows: int) -> jax.Array:
    """Returns a row for the `n` bytes that end at each position."""
    padded = jnp.pad(text.astype(jnp.uint32) + 1, ((0, 0), (n - 1, 0)))
    code = jnp.zeros(text.shape, jnp.uint32)
    for start in range(n):
        code = (code + padded[:, start : start + text.shape[1]]) * _MULTIPLIER
    return (code % rows).astype(jnp.int32)


def table(rows: int, width: int, name: str) -> nn.Embed:
    return nn.Embed(rows, width, COMPUTE, embedding_init=nn.initializers.normal(0.02), name=name)


def linear(width: int) -> nn.Dense:
    return nn.Dense(width, use_bias=False, dtype=COMPUTE)


class Layer(nn.Module):
    sizes: Sizes

    @nn.compact
    def __call__(self, x: jax.Array, bigrams: jax.Array) -> tuple[jax.Array, None]:
        sizes, norm = self.sizes, lambda x: nn.RMSNorm(dtype=COMPUTE)(x)
        x += linear(sizes.width)(table(sizes.rows_in_a_layer, sizes.row_width, "own")(bigrams))

        heads = linear(3 * sizes.width)(norm(x)).reshape(*x.shape[:2], 3 * HEADS, -1)
        attended = jax.nn.dot_product_attention(*jnp.split(heads, 3, axis=2), is_causal=True)
        x += linear(sizes.width)(attended.reshape(x.shape))
        return x + linear(sizes.width)(nn.gelu(linear(4 * sizes.width)(norm(x)))), None


class Transformer(nn.Module):
    sizes: Sizes

    @nn.compact
    def __call__(self, text: jax.Array) -> jax.Array:
        sizes = self.sizes
        x = table(256, sizes.width, "bytes")(text)
        x += table(LENGTH, sizes.width, "positions")(jnp.arange(text.shape[1]))
        for n, name in (2, "bigrams"), (3, "trigrams"):
            rows = table(sizes.rows, sizes.row_width, name)(hashed_ngrams(text, n, sizes.rows))
            x += linear(sizes.width)(rows)

        axes = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}}
        layers = nn.scan(nn.remat(Layer), in_axes=nn.broadcast, length=sizes.layers, **axes)
        x, _ = layers(sizes, name="layers")(x, hashed_ngrams(text, 2, sizes.rows_in_a_layer))
        return linear(256)(nn.RMSNorm(dtype=COMPUTE)(x)).astype(jnp.float32)


def optimizer(adamw: Callable[..., optax.GradientTransformation], steps: int) -> Any:
    def labels(params: Any) -> Any:
        return jax.tree.map_with_path(
            lambda path, _: "muon" if path[-1].key == "kernel" else "adam", params
        )

    def last_two_axes(params: Any) -> Any:
        numbers = optax.contrib.MuonDimensionNumbers
        return jax.tree.map(lambda x: numbers(x.ndim - 2, x.ndim - 1), params)

    rate = optax.warmup_cosine_decay_schedule(0, 0.02, steps // 10, steps)
    muon = optax.contrib.muon(rate, muon_weight_dimension_numbers=last_two_axes)
    parts = optax.partition({"muon": muon, "adam": adamw(rate, b2=0.99)}, labels)
    return optax.chain(optax.clip_by_global_norm(1.0), parts)


def load_text() -> tuple[np.ndarray, np.ndarray]:
    """Returns the text to train on, and every tenth file as held-out text."""
    files = [x.read_bytes() for x in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))]
    held_out = files[::10]
    del files[::10]
    return np.frombuffer(b"".join(files), np.uint8), np.frombuffer(b"".join(held_out), np.uint8)


def passages(text: np.ndarray, count: int, seed: int) -> np.ndarray:
    """Returns `count` batches. A passage has one more byte than the model reads."""
    starts = np.random.default_rng(seed).integers(len(text) - LENGTH, size=(count, BATCH, 1))
    return text[starts + np.arange(LENGTH + 1)].astype(np.int32)


def train(sizes: Sizes, steps: int, with_optax: bool, checkpoint: Path) -> float:
    """Returns the held-out loss at the end, in bits a byte."""
    jit, adamw = (jax.jit, optax.adamw) if with_optax else (jx.jit, jx.adamw)
    model, tx = Transformer(sizes), optimizer(adamw, steps)

    def loss_fn(params: Any, batch: jax.Array) -> jax.Array:
        logits = model.apply(params, batch[:, :-1])
        nats = optax.softmax_cross_entropy_with_integer_labels(logits, batch[:, 1:])
        return nats.mean() / np.log(2)

    @jit(donate_argnums=(0, 1))
    def train_step(params: Any, state: Any, batch: jax.Array, logs: bool) -> tuple[Any, ...]:
        loss, grads = jax.value_and_grad(loss_fn)(params, batch)
        updates, state = tx.update(grads, state, params)
        params = optax.apply_updates(params, updates)
        # This reads every row, so only the steps that are logged compute it.
        size = jax.lax.cond(logs, optax.tree.norm, lambda _: 0.0, params)
        return params, state, (loss, optax.tree.norm(grads), size)

    evaluate = jit(lambda params, batches: jax.lax.map(lambda x: loss_fn(params, x), batches))
    text, held_out = load_text()
    batches, held_out = passages(text, steps, seed=0), passages(held_out, 8, seed=1)
    params = jax.jit(model.init)(jax.random.key(0), batches[0, :, :-1])
    state = tx.init(params)

    for step, batch in enumerate(batches, 1):
        logs, is_last = step % LOG_EVERY == 0, step == steps
        params, state, metrics = train_step(params, state, batch, logs)
        if logs:
            print("step {}: loss {:.3f}, gradient {:.2f}, weights {:.1f}".format(step, *metrics))
        if step % EVALUATE_EVERY == 0 or is_last:
            score = float(evaluate(params, held_out).mean())
            print(f"step {step}: {score:.3f} bits a byte on held-out text")
        if step % SAVE_EVERY == 0 or is_last:
            checkpoint.write_bytes(serialization.to_bytes((params, state)))
    return score


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--optax", action="store_true", help="use optax.adamw and jax.jit")
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--checkpoint", type=Path, help="where to keep it, if anywhere")
    options, start = parser.parse_args(), time.perf_counter()
    with tempfile.TemporaryDirectory() as folder:
        path = options.checkpoint or Path(folder, "checkpoint.msgpack")
        train(Sizes(), options.steps, options.optax, path)
    print(f"{time.perf_counter() - start:.0f} s in all")
