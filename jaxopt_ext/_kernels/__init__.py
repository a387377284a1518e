"""Runs an optimizer's rule on arrays.

Every step binds one JAX primitive (`primitive.py`) on a list of leaves (`leaf.py`). Nothing more
happens until the program is lowered, since only then are its platform and its devices known
(`lowering.py`). At that point `backends.py` gives each leaf to one of three backends: `xla/`, which
defines the results; `cpu/`, which compiles C; or `gpu/`, which launches Pallas kernels. The last
two get the rule's arithmetic from `elementwise.py`, and run on each device through `shards.py`.

The backends also serve work that is not an optimizer's step: `sums.py` sums repeated rows, and
`shortcuts.py` takes pooled lookups and norms without storing a row for each id.
"""
