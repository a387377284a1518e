import os
import shlex
from collections import Counter
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.resolve()

# Set before JAX starts: four virtual devices for the sharded tests, and quick compilation.
os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "4")
os.environ.setdefault(
    "XLA_FLAGS",
    "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true "
    "--xla_cpu_parallel_codegen_split_count=1",
)
# Tests spend most of their time compiling, so native kernels and XLA's programs are both kept
# between tests and between runs, apart from the user's own caches.
CACHE = ROOT / ".test_cache"
os.environ["XDG_CACHE_HOME"] = str(CACHE)
os.environ["JAX_COMPILATION_CACHE_DIR"] = str(CACHE / "jax")
os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
os.environ["KERAS_HOME"] = str(CACHE / "keras")
os.environ["KERAS_BACKEND"] = "jax"


@pytest.fixture(autouse=True)
def quick_c_compiler(request: pytest.FixtureRequest, monkeypatch: pytest.MonkeyPatch) -> None:
    is_about_c = request.path.is_relative_to(ROOT / "tests/native")
    if not ("CC" in os.environ or is_about_c or request.node.get_closest_marker("long_run")):
        monkeypatch.setenv("CC", shlex.quote(str(ROOT / "tests/quick_cc")))


@pytest.hookimpl(tryfirst=True)  # Before `-m` selects.
def pytest_collection_modifyitems(items: list[pytest.Function]) -> None:
    """Of a test that is marked `sweep(n)`, every nth case is quick, and the others are slow."""
    seen = Counter()
    for item in items:
        sweep = item.get_closest_marker("sweep")
        if sweep:
            test = item.path, item.originalname
            if seen[test] % sweep.args[0]:
                item.add_marker(pytest.mark.slow)
            seen[test] += 1
