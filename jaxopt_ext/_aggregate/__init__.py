"""Averages gradients over workers, each weighted by its number of samples.

There are two routes with the same result. `collective.py` uses JAX's collectives inside `shard_map`
or `pmap`. `host.py` uses MPI between two jitted functions, through `exchange.py`, `link.py` and
`shutdown.py`. Both check their input with `checks.py` and pack it with `buckets.py`.
"""
