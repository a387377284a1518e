"""Missing and failing compilers, and the cache of libraries."""

import os
import platform
import shutil
import signal
import stat
import warnings
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxopt_ext as jx
from jaxopt_ext._kernels.cpu import cache
from tests.compare import assert_array_equal
from tests.native.common import finish, native_calls, start

STEP = """
import jax.numpy as jnp, jaxopt_ext as jx
tx, table = jx.sgd(0.5, implementation="native"), jnp.ones(3)
print(jx.step(tx, jx.RowSparse([1, 1], jnp.ones(2), 3), tx.init(table), table)[0].tolist())
"""
STEPPED = "[1.0, 0.0, 1.0]"
LIBRARIES = 2  # That step needs its own, and the sort.
TABLE, IDS = np.ones((50, 4), np.float32), np.int32([3, 3])


def training_step(implementation=None):
    tx = jx.sgd(0.25, implementation=implementation)
    grad = jax.grad(lambda table: table[IDS].sum())
    return jx.jit(lambda table: jx.step(tx, grad(table), tx.init(table), table)[0])


def assert_stepped(table):
    assert table[:, 0].tolist() == [1, 1, 1, 0.5] + [1] * 46


@pytest.fixture
def wrap_compiler(tmp_path, monkeypatch):
    """Sets CC to a script that runs some shell code before it compiles, and logs each build."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))

    def wrap(before=""):
        script = tmp_path / "cc"
        log = f'case "$*" in *-shared*) echo >> {tmp_path / "builds"};; esac'
        script.write_text(f'#!/bin/sh\n{log}\n{before}\nexec {shutil.which("cc")} "$@"\n')
        script.chmod(0o700)
        monkeypatch.setenv("CC", str(script))
        (tmp_path / "builds").touch()
        return lambda: len((tmp_path / "builds").read_text())

    return wrap


def libraries(tmp_path):
    return sorted((tmp_path / "cache" / "jaxopt_ext").glob("*.so"))


@pytest.mark.parametrize("command", ["no-such-compiler", "'cc"])
def test_with_no_compiler_xla_runs_in_silence_and_explain_says_why(command, monkeypatch):
    monkeypatch.setenv("CC", command)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        step = training_step()
        assert_stepped(step(TABLE))
        assert not native_calls(step.lower(TABLE))
        assert "table: xla (not native, since no C compiler was found" in jx.explain(step)(TABLE)
    with pytest.raises(ValueError, match=r'implementation="native".*no C compiler'):
        training_step("native")(TABLE)


def test_a_failing_compiler_gives_xla_and_one_warning_with_its_message(wrap_compiler):
    wrap_compiler('case "$*" in *-shared*) echo "disk is on fire" >&2; exit 3;; esac')
    with pytest.warns(UserWarning, match="exited with 3: disk is on fire") as caught:
        assert_stepped(training_step()(TABLE))
        assert_stepped(training_step()(TABLE.astype(np.float16)))
    assert len(caught) == 1
    with pytest.raises(ValueError, match=r'implementation="native".*disk is on fire'):
        training_step("native")(TABLE)


def test_a_compiler_that_writes_no_library_gives_xla(wrap_compiler):
    wrap_compiler("exit 0")
    with pytest.warns(UserWarning, match="could not build its native kernel"):
        assert_stepped(training_step()(TABLE))


def test_flags_in_cc_cannot_lose_nan_or_hide_the_kernel(monkeypatch):
    monkeypatch.setenv("CC", "cc -ffast-math -fvisibility=hidden")
    tx, table = jx.sgd(0.5, clip_gradient=1.0, implementation="native"), TABLE[0]
    step = jax.jit(lambda grad: jx.step(tx, grad, tx.init(table), table)[0])
    assert_array_equal(step(np.float32([np.nan, 2, 0, 1])), [np.nan, 0.5, 1, 0.5], equal_nan=True)


# The bits of half a subnormal, and of a third in x87's precision, before and after a step.
ARITHMETIC = f"""
import numpy as np
def bits():
    half, third = np.uint64([2]).view(np.float64) / 2, np.longdouble(1) / 3
    return int(half.view(np.uint64)[0]), str(third)
before = bits()
{STEP}
assert bits() == before
"""


@pytest.mark.sweep(2)
@pytest.mark.parametrize("command", ["gcc -funsafe-math-optimizations", "clang -Ofast"])
def test_flags_in_cc_leave_the_arithmetic_of_the_process_alone(command, tmp_path):
    if command.startswith("gcc") and platform.machine() == "x86_64":
        command += " -mpc32"
    assert finish(start("-c", ARITHMETIC, CC=command, XDG_CACHE_HOME=tmp_path)) == STEPPED


def test_a_flag_that_would_round_constants_gives_xla(monkeypatch):
    monkeypatch.setenv("CC", "gcc -fsingle-precision-constant")
    with pytest.warns(UserWarning, match="rounds constants"):
        assert_stepped(training_step()(TABLE))


def lowered_step(shapes, id_count):
    tx = jx.rowwise_adam(0.1, catch_up=False)
    params = [jax.ShapeDtypeStruct(shape, np.float32) for shape in shapes]

    def step(params):
        grads = [jx.RowSparse(np.arange(id_count), x[:id_count], len(x)) for x in params]
        return jx.step(tx, grads, tx.init(params), params)

    return jax.jit(step).lower(params)


def test_small_steps_share_a_library_and_large_ones_get_one_for_each_width(wrap_compiler):
    builds = wrap_compiler()
    for widths in ((1, 10, 64), (7, 300)):
        assert len(native_calls(lowered_step([(5000, width) for width in widths], 5))) == 1
    assert builds() == 2  # The other is the sort's.
    for id_count in (2000, 3000):
        shapes = [(id_count * size, width) for size in (10, 20) for width in (4, 16)]
        assert len(native_calls(lowered_step(shapes, id_count))) == 2
    assert builds() == 4


@pytest.mark.slow
def test_the_cache_is_filled_at_once_reused_and_mended(wrap_compiler, tmp_path):
    builds = wrap_compiler()
    assert [finish(x) for x in [start("-c", STEP) for _ in range(3)]] == [STEPPED] * 3
    assert stat.S_IMODE((tmp_path / "cache" / "jaxopt_ext").stat().st_mode) == 0o700
    before = builds()
    assert finish(start("-c", STEP)) == STEPPED and builds() == before
    for path in libraries(tmp_path):
        path.write_bytes(path.read_bytes()[:9000])
    assert finish(start("-c", STEP)) == STEPPED and builds() == before + LIBRARIES


@pytest.mark.slow
def test_a_killed_compile_leaves_nothing_to_load(wrap_compiler, tmp_path):
    half_written = (
        'for x; do [ "$last" = -o ] && echo ELF > "$x" && kill -9 $PPID $$; last=$x; done'
    )
    wrap_compiler(half_written)
    killed = start("-c", STEP, TMPDIR=tmp_path)
    killed.communicate(timeout=120)
    assert killed.returncode == -signal.SIGKILL and not libraries(tmp_path)
    wrap_compiler()
    assert finish(start("-c", STEP)) == STEPPED


@pytest.mark.slow
def test_another_processor_gets_its_own_library(wrap_compiler, tmp_path):
    builds = wrap_compiler('set -- "-DFEATURE=$FEATURE" "$@"')
    for feature in (1, 2, 1):
        assert finish(start("-c", STEP, FEATURE=feature)) == STEPPED
    assert builds() == len(libraries(tmp_path)) == 2 * LIBRARIES


def test_a_home_that_cannot_be_written_costs_the_cache_and_one_warning(wrap_compiler, tmp_path):
    wrap_compiler()
    (tmp_path / "cache").write_text("A file stops even root from making the folder.")
    with pytest.warns(UserWarning, match="cannot use its cache.*File exists") as caught:
        assert_stepped(training_step("native")(TABLE))
        assert_stepped(training_step("native")(TABLE.astype(np.float16)))
    assert len(caught) == 1


@pytest.fixture
def cached(tmp_path, monkeypatch):
    """A library that is kept three folders down, behind a link. Loading it gives its path."""
    (tmp_path / "link").symlink_to(tmp_path / "home")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "link" / "cache"))
    monkeypatch.setattr(cache.ctypes, "CDLL", Path)
    (tmp_path / "built.so").write_bytes(b"code")
    umask = os.umask(0)  # It must not make folders that it would refuse.
    cache.keep("key", tmp_path / "built.so")
    os.umask(umask)
    return cache.load("key")


@pytest.mark.parametrize(("level", "mode"), [(0, 0o770), (0, 0o1777), (1, 0o775), (2, 0o757)])
def test_a_cache_that_others_can_replace_is_neither_read_nor_written(level, mode, cached):
    cached.parents[level].chmod(mode)
    with pytest.warns(UserWarning, match="other users") as caught:
        assert cache.load("key") is None
        cache.keep("other", cached)
    assert len(caught) == 1 and str(cached.parents[level]) in str(caught[0].message)
    assert list(cached.parent.iterdir()) == [cached]


def give_away(given, monkeypatch):
    def lstat(path):
        mode, inode, device, links, owner, *rest = os.lstat(path)
        return os.stat_result((mode, inode, device, links, owner + (path == given), *rest))

    monkeypatch.setattr(Path, "lstat", lstat)


@pytest.mark.parametrize("level", [0, 2])
def test_a_cache_in_the_folder_of_another_user_is_not_read(level, cached, monkeypatch):
    give_away(cached.parents[level], monkeypatch)
    with pytest.warns(UserWarning, match="belongs to another user"):
        assert cache.load("key") is None


def test_a_library_that_another_user_could_have_written_is_not_loaded(cached, monkeypatch):
    cached.chmod(0o664)
    assert cache.load("key") is None
    cache.keep("key", cached)
    assert cache.load("key") == cached
    give_away(cached, monkeypatch)
    assert cache.load("key") is None


def test_a_sticky_folder_may_hold_the_cache(cached):
    cached.parents[1].chmod(0o1777)
    assert cache.load("key").read_bytes() == b"code"


def test_a_cache_that_cannot_be_loaded_is_reported(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    (tmp_path / "built.so").write_bytes(b"no library")
    cache.keep("key", tmp_path / "built.so")
    with pytest.warns(UserWarning, match="cannot use its cache"):
        assert cache.load("key") is None


def test_a_failed_allocation_is_an_error(tmp_path, monkeypatch):
    (header := tmp_path / "scarce.h").write_text(
        "#include <stdlib.h>\n#define malloc(size) ((size) > 400 ? NULL : malloc(size))\n"
    )
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("CC", f"cc -include {header}")
    tx = jx.sgd(0.25)
    rows = lambda ids: jx.RowSparse(ids, np.ones((len(ids), 4), np.float32), 50)
    step = jax.jit(lambda ids: jx.step(tx, rows(ids), tx.init(TABLE), TABLE)[0])
    assert_stepped(step(IDS))
    with pytest.raises(Exception, match=r"RESOURCE_EXHAUSTED.*out of memory"):
        step(np.zeros(30_000, np.int32)).block_until_ready()


@pytest.mark.slow
def test_the_persistent_compilation_cache_is_hit_by_a_new_process(tmp_path):
    counted = (
        "import jax\nhits = []\n"
        "jax.monitoring.register_event_listener(lambda name, **_: hits.append(name))\n"
        f"{STEP}\nprint(hits.count('/jax/compilation_cache/cache_misses'))"
    )
    environment = {
        "JAX_COMPILATION_CACHE_DIR": tmp_path,
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": 0,
    }
    first, second = (finish(start("-c", counted, **environment)).split("\n") for _ in range(2))
    assert first[0] == second[0] == STEPPED
    assert int(first[1]) > 0 and int(second[1]) == 0
