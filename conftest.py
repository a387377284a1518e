import os
from pathlib import Path

# Set before JAX starts: four virtual devices for the sharded tests, and quick compilation.
os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "4")
os.environ.setdefault(
    "XLA_FLAGS",
    "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true "
    "--xla_cpu_parallel_codegen_split_count=1",
)
# The tests build a few hundred native kernels, which the user's own cache can do without.
os.environ["XDG_CACHE_HOME"] = str(Path(__file__).parent.resolve() / ".native_cache")
os.environ["KERAS_HOME"] = os.path.join(os.environ["XDG_CACHE_HOME"], "keras")
os.environ["KERAS_BACKEND"] = "jax"
