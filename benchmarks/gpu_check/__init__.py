"""Checks the GPU kernels against XLA and the recorded trajectories, then times them.

    python -m benchmarks.gpu_check                   # on a card
    python -m benchmarks.gpu_check --rehearse        # anywhere, at tiny sizes
    python -m benchmarks.gpu_check --compile-only    # anywhere: how long it compiles for an H100

It needs no network, and fails if anything is wrong, or was left out for lack of time.
"""
