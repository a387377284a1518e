"""Tables that stay in the host's memory, or in files, while a step runs on any device.

The user holds such a table as a deferred array that stores a `Handle` (storage.py). Under `jx.jit`
the step is traced and rewritten as if the table were on the device. What is left of the table then
is a few operations on its rows, and `_sparsify/offload/` replaces each by a call of a native kernel
on the table's address:

    rows = pool(table, ids)                    rows, token = call(pool, address, ids, token)
    table = step(table, ids, gradient)         token = call(step, address, ids, gradient, token)

The token keeps the calls of a program in order, and donating the address orders the programs. On a
CPU, XLA makes such a call itself (calls.py). On an accelerator it is a callback, and only small
operands cross.

A write changes the storage in place, so there is only ever one value of a table. A step that uses
an older one is refused when it is traced, and a handle that was donated cannot be read.
"""
