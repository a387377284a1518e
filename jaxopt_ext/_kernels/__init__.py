"""Runs an optimizer's rule on arrays.

Every step binds one JAX primitive (`primitive.py`) on a list of leaves (`leaf.py`). Nothing more
happens until the program is lowered, since only then are its platform and its devices known
(`lowering.py`). At that point `backends.py` gives each leaf to one of three backends: `xla/`, which
defines the results; `cpu/`, which compiles C; or `gpu/`, which launches Pallas kernels. The last
two get the rule's arithmetic from `elementwise.py`, and run on each device through `shards.py`.

The backends also serve work that is not an optimizer's step: `sums.py` sums repeated rows, and
`shortcuts.py` takes pooled lookups and norms without storing a row for each id. A *pooled* lookup,
such as `table[ids].sum(1)`, sums the rows of each *bag* of ids.

These terms are used throughout, and `_rules/` has more on them:

- A *formula* is a rule with the casts, clipping and rounding around it. It *applies* if its output
  is the new parameter, and not the update.
- A *slot* is an array of the optimizer's state. A *row slot* has only one number for each row.
- A *group* is the elements that a rule reduces together, such as a row in row-wise Adagrad.
- The *listed* rows are those whose ids are in a sparse gradient. An id of -1 is *padding*.
- The *history* holds the coefficients with which a row catches up on the steps that it missed.
"""
