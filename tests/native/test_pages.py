"""What a step asks of Linux for its tables. The system's calls are replaced by a log."""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxopt_ext as jx

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has huge pages")

HUGE_PAGE, MARK, COLLAPSE = 2**21, 14, 25
SYSTEM = """
#include <errno.h>
#include <stdio.h>
#include <sys/mman.h>
static int logged(void *start, size_t length, int advice) {{
  FILE *log = fopen("{folder}/log", "a");
  fprintf(log, "%zu %zu %d\\n", (size_t)start, length, advice);
  fclose(log);
  errno = {error};
  return advice == 25 && errno ? -1 : 0;
}}
#define madvise logged
#define fopen(path, mode) fopen("{folder}/enabled", mode)
"""


@pytest.fixture
def requests(tmp_path, monkeypatch):
    """From some steps, each request's offset in the table, its length and its kind."""

    def run(table_bytes, steps, enabled="always [madvise] never", error=0):
        (tmp_path / "system.h").write_text(SYSTEM.format(folder=tmp_path, error=error))
        (tmp_path / "enabled").write_text(enabled)
        (tmp_path / "log").touch()
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
        monkeypatch.setenv("CC", f"cc -include {tmp_path / 'system.h'}")
        tx, table = jx.sgd(1.0, implementation="native"), jnp.zeros((table_bytes // 1024, 256))
        grad = jx.RowSparse(np.arange(4096), np.ones((4096, 256), np.float32), len(table))
        step = jax.jit(lambda x, grad: jx.step(tx, grad, tx.init(x), x)[0], donate_argnums=0)
        for _ in range(steps):
            table = step(table, grad)
        assert table[4095, 0] == -steps
        start = table.unsafe_buffer_pointer()
        lines = [map(int, x.split()) for x in (tmp_path / "log").read_text().splitlines()]
        found = [(address - start, length, advice) for address, length, advice in lines]
        assert all((start + x[0]) % HUGE_PAGE == x[1] % HUGE_PAGE == 0 for x in found)
        return found

    return run


def test_a_large_table_is_moved_whole_and_few_steps_ask(requests):
    size = 300 * 2**20
    collapsed = [x[:2] for x in requests(size, steps=100) if x[2] == COLLAPSE]
    (first, length), (second, rest) = sorted(set(collapsed))
    assert 0 <= first < HUGE_PAGE and second == first + length
    assert size - HUGE_PAGE < second + rest <= size
    assert len(collapsed) < 20


def test_a_system_that_has_turned_them_off_is_not_asked(requests):
    assert requests(2**25, steps=20, enabled="always madvise [never]") == []


def test_after_a_move_has_failed_it_is_left_to_linux(requests):
    kinds = [kind for *_, kind in requests(2**25, steps=20, error="ENOMEM")]
    assert kinds.count(COLLAPSE) == 1 and kinds.count(MARK) > 1
