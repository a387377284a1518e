"""Memory, threads, other compilers, and JAX's transformations."""

import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxopt_ext as jx
from tests.compare import assert_close, assert_same_bits
from tests.native import cases
from tests.native.common import finish, native_calls, start
from tests.training import MODES, advance, normal, random_rows


@pytest.mark.sweep(3)
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("lazy", [True, False])
def test_ids_outside_the_table_are_padding(lazy, mode):
    cases.check_hostile_ids(lazy, mode)


@pytest.mark.slow
def test_offsets_have_64_bits():
    rows, tx = 2**25 + 2, jx.sgd(1.0, implementation="native")  # Over 2**31 elements.
    table = jnp.zeros((rows, 64), jnp.bfloat16)
    grad = jx.RowSparse([rows - 1, 0], np.float32([[-1], [-2]]).repeat(64, 1), rows)
    step = jax.jit(lambda table: jx.step(tx, grad, tx.init(table), table)[0], donate_argnums=0)
    table = np.asarray(step(table))
    assert table[[0, 1, -2, -1]].sum(1).tolist() == [128, 0, 0, 64]


def test_arguments_that_were_not_donated_keep_their_values():
    tx, table = jx.adam(0.1, implementation="native"), jnp.asarray(normal(0, 9, 16))
    arguments = jx.RowSparse([1, 2], table[:2], 9), tx.init(table), table
    before = jax.tree.map(np.array, (arguments[0].values, *arguments[1:]))
    for step in (jx.step, jax.jit(jx.step, static_argnums=0)):
        assert not np.array_equal(step(tx, *arguments)[0], table)
        assert_same_bits((arguments[0].values, *arguments[1:]), before)


@pytest.mark.parametrize("crossed", [False, True])
def test_a_donated_table_may_also_be_a_gradient(crossed):
    tables, ids = list(normal(0, 2, 700, 16)), np.arange(700, dtype=np.int32)[::-1]
    tx = jx.sgd(0.5, implementation="native")

    def step(tables):
        grads = [jx.RowSparse(ids, x, 700) for x in tables]
        grads = [tables[1], tables[0]] if crossed else grads
        return jx.step(tx, grads, tx.init(tables), tables)[0]

    found = jax.jit(step, donate_argnums=0)(jax.tree.map(jnp.array, tables))
    grads = tables[::-1] if crossed else [x[::-1] for x in tables]
    assert_close(found, [x - 0.5 * grad for x, grad in zip(tables, grads, strict=True)])


DIGEST = """
import dataclasses, hashlib, jax, numpy as np, jaxopt_ext as jx
from tests.native.bags import native_results, random_bags
from tests.training import EVERY, normal, random_rows
table, (ids, values) = normal(0, 20_000, 40), random_rows(1, 1, 30_000, (20_000, 40))
values[0, ::7] *= 1e-20  # Their squares are subnormal.
digest = hashlib.sha256()
for name in ("rowwise_adam", "adamw_catch_up", "group_ftrl"):
    tx, params = EVERY[name](implementation="native"), [table, table]
    grads = [jx.RowSparse(ids[0], values[0], len(table)), values[0, : len(table)]]
    for x in jax.tree.leaves(jx.step(tx, grads, tx.init(params), params)):
        digest.update(np.asarray(x).tobytes())
bags = random_bags(np.random.default_rng(0), 40, 700, 40, jagged=True)
bags = dataclasses.replace(bags, rows=dataclasses.replace(bags.rows, source=table))
for x in jax.jit(native_results)(bags):
    digest.update(np.asarray(x).tobytes())
many = np.random.default_rng(0).zipf(1.7, 500_000).clip(0, 9999)  # Half of them are 1.
grad = jx.RowSparse(many, normal(2, len(many), 3), len(table))
digest.update(np.asarray(table[:, :3] + jax.numpy.zeros(3) + grad).tobytes())
print(digest.hexdigest())
"""


@pytest.mark.slow
def test_the_bits_do_not_depend_on_the_number_of_threads():
    processes = [start("-c", DIGEST, PJRT_NPROC=n, JAX_NUM_CPU_DEVICES=1) for n in (1, 2, 7)]
    assert len({finish(process) for process in processes}) == 1


def test_steps_from_several_threads_on_several_devices_all_end():
    tx, table = jx.adam(0.1), normal(0, 5000, 64)
    ids, values = random_rows(1, 1, 4000, table.shape)
    step = jax.jit(lambda *args: advance(tx, "step", *args), donate_argnums=(0, 1))

    def train(device):
        start = np.array(table), tx.init(table), jx.RowSparse(ids[0], values[0], len(table))
        *carry, grad = jax.device_put(start, device, may_alias=False)
        for _ in range(50):
            carry = step(*carry, grad)
        return np.asarray(carry[0])

    expected, pool = train(jax.devices()[0]), ThreadPoolExecutor(8)
    for found in pool.map(train, jax.devices() * 2, timeout=120):
        assert_same_bits(found, expected)


def small_step(implementation=None):
    tx = jx.adagrad(0.1, implementation=implementation)
    rows = lambda table: jx.RowSparse([1, 4, 1], table[:3], len(table))
    return jax.jit(lambda table: jx.step(tx, rows(table), tx.init(table), table)[0])


@pytest.mark.parametrize(("make", "calls"), [(jx.adam, 0), (jx.adadelta, 1)])
def test_a_dense_update_is_left_to_xla_where_xla_fuses_it(make, calls):
    tx, table = make(0.1), normal(0, 6, 4)
    assert len(native_calls(jax.jit(tx.update).lower(table, tx.init(table), table))) == calls


def test_an_exported_step_needs_no_library():
    table = normal(0, 6, 4)
    assert native_calls(small_step().lower(table))
    exported = jax.export.export(small_step())(table)
    assert "jaxopt_ext_" not in exported.mlir_module()
    assert_close(exported.call(table), small_step()(table))
    with pytest.raises(ValueError, match="exported program"):
        jax.export.export(small_step("native"))(table)


def test_it_runs_under_cond_and_vmap_and_grad():
    def results(implementation):
        step, tables = small_step(implementation), normal(0, 2, 6, 4)
        branch = lambda go: jax.lax.cond(go, step, lambda x: x, tables[0])
        slope = jax.grad(lambda table: (step(table) ** 2).sum())
        return branch(True), branch(False), jax.vmap(step)(tables), slope(tables[0])

    assert_close(results("native"), results("xla"))


@pytest.mark.slow
def test_clang_agrees_too():
    if not shutil.which("clang"):
        pytest.skip("Clang is not installed; .ci/run installs it")
    assert finish(start("-m", cases.__spec__.name, CC="clang -Wall -Werror")) == "agreed"


def sanitized(*arguments):
    """Python, with GCC's sanitizers watching the kernels and all memory that XLA allocates."""
    find = lambda name: subprocess.check_output(["gcc", f"-print-file-name={name}"], text=True)
    return start(
        *arguments,
        CC="gcc -g1 -Wall -Werror -fsanitize=address,undefined -fno-sanitize-recover=all",
        LD_PRELOAD=" ".join(find(name).strip() for name in ("libasan.so", "libstdc++.so")),
        ASAN_OPTIONS="detect_leaks=0:malloc_context_size=0",  # Recording stacks is slow.
    )


needs_linux = pytest.mark.skipif(sys.platform != "linux", reason="preloads GCC's libasan")


@pytest.mark.slow
@needs_linux
def test_the_sanitizers_find_nothing():
    assert finish(sanitized("-m", cases.__spec__.name)) == "agreed"


@pytest.mark.slow
@needs_linux
def test_the_sanitizers_would_find_a_row_beyond_the_table():
    script = """
from jaxopt_ext._kernels.cpu import call, sort
from tests.native import cases
geometry_of, sort_ids = call.geometry_of, sort.call
call.geometry_of = lambda *args: geometry_of(*args)._replace(rows=8)
sort.call = lambda name, ids, num_rows: sort_ids(name, ids, 8)
cases.check_hostile_ids(lazy=True, mode="step")
"""
    with pytest.raises(AssertionError, match="heap-buffer-overflow"):
        finish(sanitized("-c", script))
