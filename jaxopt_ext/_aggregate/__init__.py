"""The mean over workers: inside `jit` with JAX's collectives, or through the host with MPI."""
