"""Recognizes pooled bags, so that no row has to be stored for each id.

In `(table[ids] * weights[..., None]).sum(1)`, every row of the two intermediate arrays is a
weighted copy of a row of the table. Such an array is fully described by two numbers for each of its
rows: which row it copies, and the weight. A kernel can compute the sums from those and the table.
The backward pass is the same in reverse: it broadcasts each bag's gradient to all ids of the bag,
and multiplies by the weights.

- stages.py has the operations that keep an array in this form: they move, scale or zero its rows.
- chains.py has a sequence of stages, from the gather or the broadcast that makes the copies.
- pools.py finds the chains that start at a lookup and end in a sum.

A row must lie along a single axis, called the width. The analysis follows that `Axis` from array to
array, and so does not mind reshapes and transposes of the other axes.
"""
