"""Lets the rows of a table lag from one call to the next, without any reader being able to tell.

A step leaves the rows that it did not look up out of date. It returns the table and its moments as
*deferred arrays*, which share what is needed to compute the true values:

    params["table"] --+
    state.mu["table"] +--> DeferredTable: the stored arrays, and when each row was last updated
    state.nu["table"] +        |
                               +--> DeferredGroup: the history of the steps, and a lock. All the
                                    tables that one optimizer step trains share a group.

When `jx.jit` is given these arrays again, it passes the stored arrays and this bookkeeping to the
compiled program, so nothing is computed for unused rows. Any other reader first *settles* the
table: one pass brings all rows up to date in place, and the arrays are ordinary from then on.

`arrays.py` has the three classes above. `operands.py` turns them into the operands of a compiled
program, and `programs.py` compiles and calls that program. `jit.py` handles the arguments and the
options of `jax.jit`, and `stages.py` has the results of `trace`, `lower` and `compile`.
"""
