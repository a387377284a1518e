"""Compiles the kernels for GPUs that are not here. A failure can abort, so this is a process.

Usage: `python -m tests.kernels.machine_code DUMP_FOLDER`, in `cards.environment(DUMP_FOLDER)`.
It prints one line for each check that passes.
"""

import itertools
import math
import os
import re
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

import jaxopt_ext as jx
import pallas_kernels
from benchmarks.ids import CLICK_BATCH, CLICK_HIDDEN, CLICK_TABLES, CLICK_WIDTH, DLRM_LENGTHS
from tests.kernels import cards
from tests.kernels.models import readme_loss, readme_optimizer
from tests.kernels.programs import (
    OPTIMIZERS,
    largest_collective,
    largest_result,
    launches,
    operations,
    passes,
    program,
    result_shapes,
)
from tests.sparsify.bags import POOLINGS, Batch
from tests.sparsify.common import training_step

ROWS, IDS = 2**19, 48
WIDTHS = (1, 10, 64, 128, 1000)
KINDS = ("dense", "rows", "standard")
DTYPES = ("float32", "bfloat16", "float16")
BACKENDS = [name for name in pallas_kernels.BACKENDS if pallas_kernels.backend(name)]
FULL = bool(os.environ.get("FULL_COMPILE_MATRIX"))


def in_place(lowered, backend, tables, devices=1):
    """Compiles, and checks that the kernel is there, and that tables are aliased, not copied."""
    compiled = lowered.compile()
    text, tables = compiled.as_text(), [x for x in jax.tree.leaves(tables) if x.size > 2]
    assert set(launches(text)) == {backend} - {"xla"}, launches(text)
    held = sum(x.size * x.dtype.itemsize for x in tables) // devices
    assert compiled.memory_analysis().alias_size_in_bytes >= held
    assert largest_result(text, "copy") < min(x.size for x in tables) // devices
    return compiled


def cell(backend, card, name, kind, dtypes, widths):
    """One program, with a table for each pair of dtype and width. 16 bits are rounded."""
    print(backend, card, name, kind, dtypes, widths, file=sys.stderr, flush=True)
    lazy, num_ids = kind != "standard", None if kind == "dense" else IDS
    tx = OPTIMIZERS[name](implementation=backend, lazy=lazy, stochastic_rounding=True)
    fn, params, _, ids, values = program(tx, [(ROWS, w) for w in widths], num_ids=num_ids)
    cast = lambda xs: [jax.ShapeDtypeStruct(x.shape, d) for x, d in zip(xs, dtypes, strict=True)]
    tables = cast(params), jax.eval_shape(tx.init, cast(params))
    compiled = in_place(cards.lower(card, fn, *tables, ids, cast(values)), backend, tables)
    assert len(launches(compiled.as_text())) == len(widths)
    row_map = 4 * ROWS * len(widths) * (kind == "standard")
    assert compiled.memory_analysis().temp_size_in_bytes < row_map + ROWS


def matrix():
    """Every optimizer, kernel and dtype; in turn the widths and cards, or all of them if FULL."""
    for i, (name, kind) in enumerate(itertools.product(OPTIMIZERS, KINDS)):
        if FULL:
            for card, dtype in itertools.product(cards.CARDS, DTYPES):
                cell("triton", card, name, kind, [dtype] * len(WIDTHS), WIDTHS)
        elif "mosaic" in BACKENDS or i % 3 == i // 3 % 3:  # The oldest JAX gets a third.
            widths = [WIDTHS[(3 * i + k) % len(WIDTHS)] for k in range(len(DTYPES))]
            cell("triton", list(cards.CARDS)[i % 2], name, kind, DTYPES, widths)
        if "mosaic" in BACKENDS and (FULL or i % 3 == i // 3 % 3):
            dtypes = DTYPES if FULL else [DTYPES[(i // 3 + i // 9) % 3]]
            cell("mosaic", "H100", name, kind, dtypes, [128, 1024, 256][: len(dtypes)])


def compiled_with_ptx(lowered):
    return cards.with_ptx(Path(sys.argv[1]), lowered)


def kernels_among(texts):
    return [x for x in texts if re.search(r"\.entry \w*(_step|sum_repeats|squared_norm)", x)]


def ptx_of(backend, *arguments, **keywords):
    fn, *args = program(jx.adam(0.1, implementation=backend), *arguments, **keywords)
    lowered = cards.lower("H100", fn, *args)
    _, texts = compiled_with_ptx(lowered)
    return in_place(lowered, backend, args[:2]), "".join(kernels_among(texts))


def registers_suffice():
    """No kernel of the default spills, and Adam's rows keep at least half of the warps busy."""
    cases = [(jx.adam(0.1, catch_up=x), width, 4096) for x in (False, True) for width in (64, 128)]
    widest = [OPTIMIZERS[name]() for name in ("adamw", "group_ftrl")]
    for tx, width, ids in cases + [(tx, 4096, ids) for tx in widest for ids in (None, IDS)]:
        _, texts = compiled_with_ptx(
            cards.lower("H100", *program(tx, [(4096, width)], num_ids=ids))
        )
        usages = [cards.usage(text) for text in kernels_among(texts)]
        assert usages and not any(x.spilled_bytes for x in usages), usages
        assert width > 128 or min(x.occupancy for x in usages) >= 0.5, usages


def readme_step_with_clipping():
    table = jax.ShapeDtypeStruct((10**6, 64), jnp.float32)
    params, ids = {"items": table, "head": jnp.ones(64)}, jax.ShapeDtypeStruct((2**16,), jnp.int32)
    tx = readme_optimizer()
    step = jx.sparsify(training_step(readme_loss, tx))
    compiled, texts = compiled_with_ptx(
        cards.lower("H100", step, params, jax.eval_shape(tx.init, params), ids)
    )
    assert passes(compiled.as_text(), ids.size * 64) <= 11, passes(
        compiled.as_text(), ids.size * 64
    )
    assert not has_float_atomics(texts)


def has_float_atomics(texts):
    """Under jax 0.10, XLA adds floats in a loop of compare-and-swap."""
    return any(re.search(r"\b(atom|red)\.\S*(f32|cas)", text) for text in texts)


def replicas_sum_in_one_order():
    """With the batch split over two cards, and a table on both. XLA's own sums are the control."""
    for kind, clip, implementation in [
        (AxisType.Auto, optax.clip_by_global_norm, None),
        (AxisType.Explicit, optax.clip_by_global_norm, None),
        (AxisType.Auto, optax.clip, None),
        (AxisType.Auto, optax.clip_by_global_norm, "xla"),
    ]:
        mesh = Mesh(np.array(cards.devices("H100", 2)), ("x",), axis_types=(kind,))
        whole, split = (NamedSharding(mesh, spec) for spec in (PartitionSpec(), PartitionSpec("x")))
        out = split if kind == AxisType.Explicit else None
        tx = optax.chain(clip(1.0), jx.adam(0.1, implementation=implementation))
        step = training_step(
            lambda x, ids, out=out: jnp.sin(x.at[ids].get(out_sharding=out)).sum(), tx
        )
        table = jax.ShapeDtypeStruct((ROWS, 64), jnp.float32)
        placed = lambda x, whole=whole: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=whole)
        tables = jax.tree.map(placed, (table, jax.eval_shape(tx.init, table)))
        ids = jax.ShapeDtypeStruct((IDS,), jnp.int32, sharding=split)
        traced = jax.jit(jx.sparsify(step), donate_argnums=(0, 1)).trace(*tables, ids)
        _, texts = compiled_with_ptx(traced.lower(lowering_platforms=("cuda",)))
        assert has_float_atomics(texts) == (implementation == "xla"), (kind, clip, implementation)


def dense_vectors_beyond_int32():
    _, ptx = ptx_of("triton", [(2**32 + 5,)], jnp.bfloat16)
    assert re.search(r"ld\.global\S*\.v4", ptx) and re.search(r"st\.global\S*\.v4", ptx)
    assert re.search(r"setp\.\w+\.[su]64", ptx)  # The last tile's mask.


def rows_beyond_int32_without_atomics():
    compiled, ptx = ptx_of("triton", [(2**25, 128)], num_ids=4096)
    assert len(launches(compiled.as_text())) == 3
    assert re.search(r"ld\.global\S*\.v4", ptx) and "bar.sync" in ptx
    assert re.search(r"(mul|mad)\.wide\.[su]32 [^;]*, (128|512)\b|shl\.b64 [^;]*, [79];", ptx)
    assert not re.search(r"\b(atom|red)\.", ptx)
    assert compiled.memory_analysis().temp_size_in_bytes < 4096 * 128 * 4


def mosaic_vectors_beyond_int32():
    if "mosaic" in BACKENDS:
        _, ptx = ptx_of("mosaic", [(2**32 + 1024,)], jnp.bfloat16)  # Too long for uint32.
        assert re.search(r"ld\.global\S*\.v[24]", ptx)
        assert re.search(
            r"(mul|mad)\.wide\.[su]32 [^;]*, (1024|4096)\b|shl\.b64 [^;]*, 1[02];", ptx
        )


def other_shapes():
    for backend in BACKENDS:
        tx = jx.adam(0.1, implementation=backend, state_dtype=jnp.float16)
        for fn, *args in (
            program(tx, [(2**20 + 3,)]),
            program(tx, [(ROWS, 128)], "float32", 64, False),
        ):
            compiled = in_place(cards.lower("H100", fn, *args), backend, args[:2])
            assert compiled.memory_analysis().temp_size_in_bytes < ROWS
        fn, *args = program(jx.adagrad(0.1, implementation=backend), [(64, 128)], num_ids=8)
        args = jax.tree.map(lambda x: jax.ShapeDtypeStruct((3, *x.shape), x.dtype), args)
        assert launches(cards.lower("H100", jax.vmap(fn), *args).compile().as_text()) == [backend]
    fn, *args = program(jx.group_ftrl(0.1, axis=0), [(5, 3), (7,), (300, 500)])
    assert launches(in_place(cards.lower("A100", fn, *args), "triton", args[:2]).as_text()) == [
        "triton"
    ]


def stacked_table_under_a_guard():
    tx = jx.adam(0.1, implementation="triton")

    @jx.sparsify
    def step(table, state, ids):
        look_up = jax.vmap(lambda table, ids: table[ids])
        loss, grad = jax.value_and_grad(lambda table: jnp.sin(look_up(table, ids)).sum())(table)
        new = jx.step(tx, grad, state, table)
        return jax.tree.map(lambda x, y: jnp.where(jnp.isfinite(loss), x, y), new, (table, state))

    table = jax.ShapeDtypeStruct((4, ROWS, 64), jnp.float32)
    tables, ids = (table, jax.eval_shape(tx.init, table)), jax.ShapeDtypeStruct((4, IDS), jnp.int32)
    compiled = in_place(cards.lower("H100", step, *tables, ids), "triton", tables)
    assert compiled.memory_analysis().temp_size_in_bytes < ROWS


def click_model(tx, lengths, wrap=jx.sparsify):
    """A step of 26 tables and a network, and its arguments. A bag of one is a plain lookup."""

    def loss(params, ids):
        pairs = zip(params["tables"], ids, strict=True)
        x = jnp.concatenate([table[i].sum(1) for table, i in pairs], axis=1)
        for weights, bias in params["layers"]:
            x = jax.nn.relu(x) @ weights + bias
        return optax.sigmoid_binary_cross_entropy(x[:, 0], ids[0][:, 0] % 2).mean()

    floats = lambda *shape: jax.ShapeDtypeStruct(shape, jnp.float32)
    widths = itertools.pairwise([26 * CLICK_WIDTH, *CLICK_HIDDEN, 1])
    params = {
        "tables": [floats(rows, CLICK_WIDTH) for rows in CLICK_TABLES],
        "layers": [(floats(m, n), floats(n)) for m, n in widths],
    }
    ids = [jax.ShapeDtypeStruct((CLICK_BATCH, n), jnp.int32) for n in lengths]
    return wrap(training_step(loss, tx)), params, jax.eval_shape(tx.init, params), ids


def many_tables():
    step, params, state, ids = click_model(jx.adam(0.1), DLRM_LENGTHS)
    compiled = cards.lower("H100", step, params, state, ids).compile()
    text = compiled.as_text()
    pooled = CLICK_BATCH * len(CLICK_TABLES) * CLICK_WIDTH  # Less than the rows of one long bag.
    stored = result_shapes("\n".join(operations(text)), "fusion")
    assert max(map(math.prod, stored)) <= pooled
    # Only the gradients of tables that share a launch may have more rows than there are bags.
    row_counts = [math.prod(shape[:-1]) for shape in stored if shape[-1:] == (CLICK_WIDTH,)]
    assert sum(n for n in row_counts if n > CLICK_BATCH) * CLICK_WIDTH <= pooled, row_counts
    assert launches(text) and len(operations(text)) <= 100, "\n".join(operations(text))
    assert largest_result(text, "copy") < CLICK_TABLES[0] * CLICK_WIDTH


def tables_share_the_code_that_sums():
    """Triton's time to compile grows faster than the number of loads."""

    def loads(tables):
        _, ptx = ptx_of("triton", [(ROWS, 64)] * tables, num_ids=4096)
        return ptx.count("ld.global")

    # A table adds the loads of its weights and two moments. One alone sums in smaller tiles.
    assert loads(5) - loads(2) <= 3 * 3


def bags_store_no_row_for_each_id():
    tx, batch = jx.rowwise_adagrad(0.1), Batch.draw(0, ROWS, 256, 32)
    table = jax.ShapeDtypeStruct((ROWS, 64), jnp.float32)

    def loss(table, batch):
        poolings = [POOLINGS[x] for x in ("flax", "where", "einsum", "jagged, weights")]
        return sum(jnp.sin(pooling(table, batch)).sum() for pooling in poolings)

    step, tables = jx.sparsify(training_step(loss, tx)), (table, jax.eval_shape(tx.init, table))
    compiled = in_place(cards.lower("H100", step, *tables, batch), "triton", tables)
    assert compiled.memory_analysis().temp_size_in_bytes < batch.ids.size * 64 * 4


def two_cards():
    mesh = Mesh(np.array(cards.devices("H100", 2)), ("x",), axis_types=(AxisType.Explicit,))

    def by_rows(x):
        sharding = NamedSharding(mesh, PartitionSpec("x") if x.size > 2 else PartitionSpec())
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding)

    names = OPTIMIZERS if FULL else ["rowwise_adam"]
    for name, backend in itertools.product(names, ["xla", *BACKENDS]):
        fn, *args = program(OPTIMIZERS[name](implementation=backend), [(ROWS, 128)], num_ids=IDS)
        args = jax.tree.map(by_rows, args)
        traced = jax.jit(fn, donate_argnums=(0, 1)).trace(*args)
        lowered = traced.lower(lowering_platforms=("cuda",))
        compiled = in_place(lowered, backend, args[:2], devices=2)
        moved = largest_collective(compiled.as_text())
        assert 0 < moved <= IDS * 128, (name, backend, moved)
        assert compiled.memory_analysis().temp_size_in_bytes < ROWS


CHECKS = [
    dense_vectors_beyond_int32,
    rows_beyond_int32_without_atomics,
    mosaic_vectors_beyond_int32,
    other_shapes,
    stacked_table_under_a_guard,
    many_tables,
    tables_share_the_code_that_sums,
    bags_store_no_row_for_each_id,
    two_cards,
    registers_suffice,
    readme_step_with_clipping,
    replicas_sum_in_one_order,
    matrix,
]

if __name__ == "__main__":
    cards.run_checks(CHECKS)
