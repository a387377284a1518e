"""Compiles the kernels for GPUs that are not here. A failure can abort, so this is a process.

Usage: `python -m tests.kernels.machine_code CHECK ...`, in `cards.environment`. It prints the name
of each check that passes.
"""

import itertools
import math
import re
import sys
from functools import partial
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

import jaxopt_ext as jx
from benchmarks.ids import CLICK_BATCH, CLICK_HIDDEN, CLICK_TABLES, CLICK_WIDTH, DLRM_LENGTHS
from jaxopt_ext._kernels.gpu import trials
from pallas_kernels import gpu, runs
from tests.kernels import cards, programs
from tests.kernels.models import readme_loss, readme_optimizer
from tests.kernels.programs import (
    IDS,
    OPTIMIZERS,
    ROWS,
    WholeStep,
    largest_collective,
    largest_result,
    launches,
    operations,
    passes,
    program,
    reasons_for_no_kernel,
    result_shapes,
)
from tests.sparsify.bags import POOLINGS, Batch
from tests.sparsify.common import training_step

LAZY_ADAM = partial(jx.adam, 0.1, catch_up=False)


def is_like_a_table(x):
    """Not a counter."""
    return x.size > 2


def large_copies(text, size):
    """The shapes of those that have at least `size` elements."""
    copies = (jax.ShapeDtypeStruct(shape, bool) for shape in result_shapes(text, "copy"))
    return {x.shape for x in copies if x.size >= size and is_like_a_table(x)}


def in_place(compiled, tables, devices=1):
    """Checks that tables are aliased, and not copied."""
    tables = list(filter(is_like_a_table, jax.tree.leaves(tables)))
    held = sum(x.size * x.dtype.itemsize for x in tables) // devices
    assert compiled.memory_analysis().alias_size_in_bytes >= held
    copies = large_copies(compiled.as_text(), min(x.size for x in tables) // devices)
    assert not copies, copies
    return compiled


def with_kernels(fn, *args):
    """The compiled program, which has a kernel, and the PTX of the kernels that are new."""
    compiled, texts = cards.with_ptx(lambda: cards.lower(fn, *args).compile())
    assert launches(compiled.as_text())
    kernels = [x for x in texts if re.search(r"\.entry \w*_mosaic_gpu_kernel", x)]
    assert not any(re.search(r"\b(atom|red)\.", ptx) for ptx in kernels)
    return compiled, kernels


def step_kernels(tx, *arguments, **keywords):
    """The compiled program, and the PTX of its step, which must be new."""
    fn, *args = program(tx, *arguments, **keywords)
    compiled, kernels = with_kernels(fn, *args)
    steps = [x for x in kernels if re.search(r"\.entry \w+_step", x)]
    assert steps
    return in_place(compiled, args[:2]), steps


def this_cards_share(cases):
    """The cards take turns, unless `cards.FULL`."""
    turn = cards.TARGETS.index(cards.CARD)
    return [x for i, x in enumerate(cases) if cards.FULL or (i + i // 3 + i // 9) % 3 == turn]


def every_optimizer():
    """Each is in place, and spills no register."""
    for cell in this_cards_share(programs.matrix(cards.FULL)):
        print(cell, file=sys.stderr, flush=True)
        fn, *args = cell.program()
        compiled, kernels = with_kernels(fn, *args)
        in_place(compiled, args[:2])
        steps = [x for x in operations(compiled.as_text()) if "_step/" in x]
        assert launches("".join(steps)) == len(cell.widths)
        assert kernels and not any(cards.usage(x).spilled_bytes for x in kernels)
        row_map = 4 * ROWS * len(cell.widths) * (cell.kind == "standard")
        assert compiled.memory_analysis().temp_size_in_bytes < row_map + ROWS


def a_card_is_chosen_by_its_capability():
    """Not by its name. Mosaic must be told of a card before the H100, or picks what it lacks."""
    fn, *args = program(jx.adam(0.1), [(ROWS, 64)], num_ids=8)
    assert ".target sm_89" in with_kernels(fn, *args)[1][0]
    assert not launches(cards.lower(fn, *args, card="T4").compile().as_text())
    assert "the Tesla T4 has 7.5" in reasons_for_no_kernel(fn, *args, sharding=cards.sharding("T4"))


def adam_keeps_half_of_the_warps_busy():
    cases = [(LAZY_ADAM(), [(4096, width)]) for width in (1, 10, 64, 100, 128)]
    cases += [(jx.adam(0.1), [(4096, width)]) for width in (64, 128)]
    cases += [(LAZY_ADAM(), [(4096 + i, 64) for i in range(26)]), (jx.adam(0.1), [(2**20, 128)])]
    for tx, shapes in cases:
        for usage in map(cards.usage, step_kernels(tx, shapes, num_ids=shapes[0][0])[1]):
            print(shapes[0], len(shapes), usage, file=sys.stderr)
            assert usage.occupancy >= 0.5 and not usage.spilled_bytes, (shapes, usage)


def the_widest_rows_spill_nothing():
    rounded = {"stochastic_rounding": True, "state_dtype": jnp.float16}
    heaviest = [
        jx.rowwise_adam(0.1, **rounded),
        jx.adamw(0.1, **rounded),
        jx.group_ftrl(0.1, l1=0.1, **rounded),
    ]
    for tx, ids in itertools.product(heaviest, (None, IDS)):
        _, kernels = step_kernels(tx, [(4096, 4096)], jnp.bfloat16, ids)
        assert not any(cards.usage(ptx).spilled_bytes for ptx in kernels)


def readme_step_with_clipping():
    table = jax.ShapeDtypeStruct((10**6, 64), jnp.float32)
    params, ids = {"items": table, "head": jnp.ones(64)}, jax.ShapeDtypeStruct((2**16,), jnp.int32)
    tx = readme_optimizer()
    step = training_step(readme_loss, tx)
    given = params, jax.eval_shape(tx.init, params), ids
    compiled, texts = cards.with_ptx(lambda: cards.lower(step, *given).compile())
    count = passes(compiled.as_text(), ids.size * 64)
    print(count, "passes", file=sys.stderr)
    assert count <= 11, count
    assert not has_float_atomics(texts)
    sorts = re.findall(r' sort\(|custom_call_target="[^"]*sort', compiled.as_text())
    assert len(sorts) == 1  # The norm and the step share it.


def has_float_atomics(texts):
    """XLA may also add floats in a loop of compare-and-swap."""
    return any(re.search(r"\b(atom|red)\.\S*(f32|cas)", text) for text in texts)


def short_tables_are_summed_without_atomics():
    """Their gradients are held whole. XLA's own sums are the control."""
    tables = [jax.ShapeDtypeStruct((rows, 64), jnp.float32) for rows in (10, 200, 2000)]
    ids = jax.ShapeDtypeStruct((4096,), jnp.int32)

    def loss(tables, ids):
        return sum(jnp.sin(table[ids]).sum() + jnp.cos(table[ids[:150]]).sum() for table in tables)

    for implementation in (None, "xla"):
        tx = optax.chain(optax.clip(1.0), jx.adam(0.1, implementation=implementation))
        given = tables, jax.eval_shape(tx.init, tables), ids
        lowered = cards.lower(training_step(loss, tx), *given)
        scatters_floats = result_shapes(lowered.compile().as_text(), "scatter", dtype="f32")
        assert bool(scatters_floats) == (implementation == "xla")


def replicas_sum_in_one_order():
    """With the batch split over two cards, and a table on both. XLA's own sums are the control."""
    for kind, clip, implementation in [
        (AxisType.Auto, optax.clip_by_global_norm, None),
        (AxisType.Explicit, optax.clip_by_global_norm, None),
        (AxisType.Auto, optax.clip, None),
        (AxisType.Auto, optax.clip_by_global_norm, "xla"),
    ]:
        mesh = Mesh(np.array(cards.devices(2)), ("x",), axis_types=(kind,))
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
        traced = jx.jit(step, donate_argnums=(0, 1)).trace(*tables, ids)
        _, texts = cards.with_ptx(lambda traced=traced: traced.lower().compile())
        assert has_float_atomics(texts) == (implementation == "xla"), (kind, clip, implementation)


def has_vectors(ptx, words):
    return all(f"{access}.global.v4.{words}" in ptx for access in ("ld", "st"))


def dense_vectors_beyond_int32():
    _, (ptx,) = step_kernels(LAZY_ADAM(), [(2**32 + 5,)], jnp.bfloat16)
    assert has_vectors(ptx, "b16") and has_vectors(ptx, "b32")
    assert re.search(r"(mul|mad)\.wide\.u32 [^;]*, 512\b|shl\.b64 [^;]*, 9;", ptx)
    assert re.search(r"setp\.\w+\.[su]64", ptx)  # The ragged end's mask.


def row_vectors_beyond_int32():
    """Beside the step there are two launches that sum repeats."""
    for tx, is_lazy in (LAZY_ADAM(), True), (jx.adam(0.1), False):
        compiled, kernels = step_kernels(tx, [(2**25, 128)], num_ids=4096)
        assert launches(compiled.as_text()) == 3
        assert not is_lazy or has_vectors(kernels[0], "b32")
        wide = r"(mul|mad)\.wide\.u32 [^;]*, (128|512)\b|shl\.b64 [^;]*, [79];"
        assert all(re.search(wide, ptx) for ptx in kernels)
        assert compiled.memory_analysis().temp_size_in_bytes < 4096 * 128 * 4


def other_shapes():
    tx = LAZY_ADAM(implementation="mosaic", state_dtype=jnp.float16)
    for fn, *args in (
        program(tx, [(2**20 + 3,)]),
        program(tx, [(ROWS, 128)], "float32", 64, False),
    ):
        compiled = in_place(with_kernels(fn, *args)[0], args[:2])
        assert compiled.memory_analysis().temp_size_in_bytes < ROWS
    fn, *args = program(jx.group_ftrl(0.1, axis=0), [(5, 3), (7,), (300, 500)])
    in_place(with_kernels(fn, *args)[0], args[:2])
    fn, *args = program(jx.adam(0.1), [(1024,)] * 500)
    assert launches(with_kernels(fn, *args)[0].as_text()) == 16


def a_batch_of_tables_is_one_launch_in_place():
    fn, *args = program(jx.adagrad(0.1), [(ROWS, 128)], num_ids=8)
    args = jax.tree.map(lambda x: jax.ShapeDtypeStruct((3, *x.shape), x.dtype), args)
    compiled, _ = with_kernels(jax.vmap(fn), *args)
    in_place(compiled, jax.tree.map(lambda x: x if x.ndim == 3 else None, args[:2]))
    assert launches(compiled.as_text()) == 1 and " while(" not in compiled.as_text()
    assert compiled.memory_analysis().temp_size_in_bytes < ROWS


def a_kernel_runs_once_if_a_scan_slices_its_operands_or_stacks_its_results():
    """The control: without the barriers, jax 0.11 runs it twice on the same arrays."""
    tx = jx.adagrad(0.1, implementation="mosaic")
    fn, *args = program(tx, [(8, 4096)], num_ids=8)

    def stacking(tables, state, *batch):
        def step(carry, _):
            carry = fn(*carry, *batch)
            return carry, carry

        return jax.lax.scan(step, (tables, state), length=3)

    def slicing(*given):
        stacks = jax.tree.map(lambda x: jnp.stack([x, 2 * x, 3 * x]), given[:2])
        return jax.lax.map(lambda own: fn(*own, *given[2:]), stacks), stacks

    for steps in stacking, slicing:
        text = with_kernels(steps, *args)[0].as_text()
        assert launches(text) == 1 and "%dynamic_slice_fusion" not in text
    if jax.__version_info__ < (0, 12):
        jax.clear_caches()
        with mock.patch.object(gpu, "_kept_out_of_fusions", lambda arrays: arrays):
            assert launches(with_kernels(stacking, *args)[0].as_text()) == 2
        jax.clear_caches()


def a_kernel_is_compiled_once_for_its_trial_and_its_program():
    fn, *args = program(jx.adagrad(0.3), [(1000, 8)], num_ids=64)
    lowered, on_trial = cards.with_ptx(lambda: cards.lower(fn, *args))
    _, again = cards.with_ptx(lowered.compile)
    assert any("mosaic_gpu_kernel" in x for x in on_trial)
    assert not any("mosaic_gpu_kernel" in x for x in again)


def stacked_table_under_a_guard():
    tx = jx.adam(0.1, implementation="mosaic")

    def step(table, state, ids):
        look_up = jax.vmap(lambda table, ids: table[ids])
        loss, grad = jax.value_and_grad(lambda table: jnp.sin(look_up(table, ids)).sum())(table)
        new = jx.step(tx, grad, state, table)
        return jax.tree.map(lambda x, y: jnp.where(jnp.isfinite(loss), x, y), new, (table, state))

    table = jax.ShapeDtypeStruct((4, ROWS, 64), jnp.float32)
    tables, ids = (table, jax.eval_shape(tx.init, table)), jax.ShapeDtypeStruct((4, IDS), jnp.int32)
    compiled = in_place(with_kernels(step, *tables, ids)[0], tables)
    assert compiled.memory_analysis().temp_size_in_bytes < ROWS


def whole_steps():
    """Every table gets a kernel by default."""
    for whole in this_cards_share(programs.WHOLE_STEPS):
        step, params, state, ids = whole.program()
        text = with_kernels(step, params, state, ids)[0].as_text()
        print(whole, len(operations(text)), "operations", file=sys.stderr, flush=True)
        steps = [x for x in operations(text) if "rows_step" in x and launches(x)]
        norms = [x for x in operations(text) if "squared_norm/" in x and launches(x)]
        assert len(steps) == len(whole.widths)
        assert len(norms) == len(whole.widths) * whole.clips
        assert all("f32[{},{}]".format(*x.shape) in "".join(steps) for x in params["tables"])
        assert len(whole.widths) > 1 or len(operations(text)) <= 100, "\n".join(operations(text))
        assert not {x.shape for x in params["tables"]} & set(result_shapes(text, "copy"))


def twenty_six_tables_take_few_launches_and_store_no_row_for_each_id():
    text = with_kernels(*WholeStep(26, (CLICK_WIDTH,), has_bags=True).program())[0].as_text()
    print(len(operations(text)), "operations", file=sys.stderr)
    assert len(operations(text)) <= 100, "\n".join(operations(text))
    # The last hidden layer is stepped by a launch of its own, while the backward pass needs it.
    assert large_copies(text, CLICK_TABLES[0] * CLICK_WIDTH) <= {CLICK_HIDDEN}
    pooled = CLICK_BATCH * len(CLICK_TABLES) * CLICK_WIDTH  # Less than the rows of one long bag.
    # The history is written in place, two pages at a time.
    made = "\n".join(x for x in operations(text) if not re.search(r"update_slice.*__entries", x))
    assert largest_result(made, "fusion") <= pooled
    # Only the gradients of tables that share a launch may have more rows than there are bags.
    stored = result_shapes(made, "fusion", dtype="f32")
    row_counts = [math.prod(shape[:-1]) for shape in stored if shape[-1:] == (CLICK_WIDTH,)]
    # A table with fewer rows than ids is taken to its position whole, once.
    for rows, length in zip(CLICK_TABLES, DLRM_LENGTHS, strict=True):
        if rows < CLICK_BATCH * length and rows in row_counts:
            row_counts.remove(rows)
        if length > 8:  # Such bags are summed in parts.
            row_counts.remove(CLICK_BATCH * math.ceil(length / 8))
    assert 0 < sum(n for n in row_counts if n > CLICK_BATCH) * CLICK_WIDTH <= pooled, row_counts


def given_rows(count, **options):
    """A step on tables of one width, each with ids of its own."""
    tx = jx.adam(0.1, **options)
    _, tables, state, _, rows = program(
        tx, [(10_000 + 777 * i, 32) for i in range(count)], num_ids=1024
    )

    def step(tables, state, ids, rows):
        return jx.step(tx, list(map(jx.RowSparse, ids, rows, map(len, tables))), state, tables)

    return step, tables, state, [jax.ShapeDtypeStruct((1024,), jnp.int32)] * count, rows


def twenty_tables_of_one_width():
    text = with_kernels(*given_rows(20))[0].as_text()
    print(len(operations(text)), "operations", file=sys.stderr)
    assert len(operations(text)) <= 60, "\n".join(operations(text))


def a_launch_that_xla_cannot_compile_is_left_to_xla():
    """The control: without its barrier, the sort of two tables fails, and that of one does not."""
    with mock.patch.object(runs, "_running_count", lambda flags: jnp.cumsum(flags, dtype="int32")):
        two = given_rows(2, catch_up=False)
        assert not launches(cards.lower(*two).compile().as_text())
        assert "launch did not compile" in reasons_for_no_kernel(*two, sharding=cards.sharding())
        with_kernels(*given_rows(1, catch_up=False))
    jax.clear_caches()
    trials._failure_to_compile.cache_clear()
    with_kernels(*given_rows(2, catch_up=False))


def tables_share_all_the_code():
    def loads(tables):
        _, kernels = step_kernels(jx.adam(0.1), [(ROWS, 64)] * tables, num_ids=2048)
        return sorted(ptx.count("ld.global") for ptx in kernels)

    assert loads(2) == loads(3)


def bags_store_no_row_for_each_id():
    tx, batch = jx.rowwise_adagrad(0.1), Batch.draw(0, ROWS, 256, 32)
    table = jax.ShapeDtypeStruct((ROWS, 64), jnp.float32)

    def loss(table, batch):
        poolings = [POOLINGS[x] for x in ("flax", "where", "einsum", "jagged, weights")]
        return sum(jnp.sin(pooling(table, batch)).sum() for pooling in poolings)

    step, tables = training_step(loss, tx), (table, jax.eval_shape(tx.init, table))
    compiled = in_place(with_kernels(step, *tables, batch)[0], tables)
    assert compiled.memory_analysis().temp_size_in_bytes < batch.ids.size * 64 * 4


def two_cards():
    mesh = Mesh(np.array(cards.devices(2)), ("x",), axis_types=(AxisType.Explicit,))

    def by_rows(x):
        spec = PartitionSpec("x") if is_like_a_table(x) else PartitionSpec()
        sharding = NamedSharding(mesh, spec)
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding)

    names = OPTIMIZERS if cards.FULL else ["rowwise_adam"]
    for name, backend in itertools.product(names, ["xla", "mosaic", None]):
        fn, *args = program(OPTIMIZERS[name](implementation=backend), [(ROWS, 128)], num_ids=IDS)
        args = jax.tree.map(by_rows, args)
        compiled = jx.jit(fn, donate_argnums=(0, 1)).lower(*args).compile()
        in_place(compiled, args[:2], devices=2)
        assert bool(launches(compiled.as_text())) == (backend != "xla")
        moved = largest_collective(compiled.as_text())
        assert 0 < moved <= IDS * 128, (name, backend, moved)
        assert compiled.memory_analysis().temp_size_in_bytes < ROWS


def eight_cards_exchange_rows_and_step_their_own_shards():
    tx = optax.chain(optax.clip_by_global_norm(1.0), jx.adamw(0.1))

    def lower(kind):
        mesh = Mesh(np.array(cards.devices(8)), ("x",), (kind,))
        split, whole = (NamedSharding(mesh, x) for x in (PartitionSpec("x"), PartitionSpec()))
        out = split if kind == AxisType.Explicit else None

        def loss(tables, ids):
            rows, bags = (x.at[ids].get(out_sharding=out) for x in tables)
            return jnp.sin(rows).sum() + jnp.sin(bags.sum(1)).sum()

        def by_rows(x):
            return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=split if x.ndim else whole)

        tables = [jax.ShapeDtypeStruct((2**22, 64), jnp.float32)] * 2
        ids = jax.ShapeDtypeStruct((2048, 32), jnp.int32)
        args = jax.tree.map(by_rows, (tables, jax.eval_shape(tx.init, tables), ids))
        return jx.jit(training_step(loss, tx), donate_argnums=(0, 1)).lower(*args), args

    for lowered, args in map(lower, (AxisType.Explicit, AxisType.Auto)):
        compiled = lowered.compile()
        text, shard = compiled.as_text(), (2**22 // 8, 64)
        in_place(compiled, args[:2], devices=8)
        steps = [x for x in text.splitlines() if "rows_step" in x and launches(x)]
        assert (
            sum("f32[{},{}]".format(*shard) in x for x in steps) == 2
        )  # The first round, and the rest.
        assert shard not in result_shapes(text, "copy")
        assert 0 < largest_collective(text) < 1.3 * 8192 * 64
        assert compiled.memory_analysis().temp_size_in_bytes < 2**26
        # Atomic additions of floats would make the bits vary from run to run.
        assert not re.search(r"f32\[\S+ scatter\(", text)


def a_table_on_the_host_never_comes_to_the_card():
    tx, length = optax.chain(optax.clip_by_global_norm(1.0), jx.adam(0.1)), 3_000_001
    params = {"table": jx.on_host(jax.ShapeDtypeStruct((length, 64), jnp.float32))}
    params["head"] = jax.ShapeDtypeStruct((64,), jnp.float32)
    ids = jax.ShapeDtypeStruct((256, 32), jnp.int32, sharding=cards.sharding())
    loss = lambda params, ids: jnp.sin(params["table"][ids] @ params["head"]).sum()
    step = jx.jit(training_step(loss, tx), donate_argnums=(0, 1))
    with cards.without_callbacks():
        compiled = step.lower(params, tx.init(params | {"head": jnp.ones(64)}), ids).compile()
    text = compiled.as_text()
    assert f"[{length}" not in text and text.count('"xla_ffi_python_gpu_callback"') == 2
    assert compiled.memory_analysis().temp_size_in_bytes < 8 * 8192 * 64 * 4


ON_EVERY_CARD = [
    whole_steps,
    every_optimizer,
    a_kernel_runs_once_if_a_scan_slices_its_operands_or_stacks_its_results,
    a_kernel_is_compiled_once_for_its_trial_and_its_program,
]
ON_AN_H100 = [
    dense_vectors_beyond_int32,
    row_vectors_beyond_int32,
    other_shapes,
    a_batch_of_tables_is_one_launch_in_place,
    stacked_table_under_a_guard,
    twenty_tables_of_one_width,
    twenty_six_tables_take_few_launches_and_store_no_row_for_each_id,
    a_launch_that_xla_cannot_compile_is_left_to_xla,
    tables_share_all_the_code,
    bags_store_no_row_for_each_id,
    two_cards,
    a_table_on_the_host_never_comes_to_the_card,
    eight_cards_exchange_rows_and_step_their_own_shards,
    adam_keeps_half_of_the_warps_busy,
    the_widest_rows_spill_nothing,
    readme_step_with_clipping,
    short_tables_are_summed_without_atomics,
    replicas_sum_in_one_order,
]

if __name__ == "__main__":
    cards.run_checks([*ON_AN_H100, *ON_EVERY_CARD, a_card_is_chosen_by_its_capability])
