"""The interpreter, which traces a training step anew with rows in place of each dense gradient.

JAX differentiates a lookup into a scatter of a few rows into a table of zeros. Everything after
that costs as much as the table, although nearly all of it computes on zeros:

    def step(table, ids):                    # What JAX traces:
        rows = (2 * table)[ids]              #   a table-sized product, then a gather
        slopes = cos(rows)
        grad = 2 * zeros.at[ids].add(slopes) #   a table-sized scatter and product
        return table - 0.1 * grad            #   a table-sized product and difference

    def step(table, ids):                    # What the interpreter traces:
        rows = 2 * table[ids]                #   only the rows that are read
        slopes = cos(rows)
        return table.at[ids].add(-0.1 * 2 * slopes)

`interpreter.py` walks the operations in order, and holds one of three values for each variable:

- An ordinary array.
- `Rows` (rows.py), for a gradient and whatever is computed from it. They hold the ids that were
  looked up, a row for each (the *listed* rows), and one *fill* row that stands for all other rows.
- A `Member` (members.py), for a table or an optimizer's slot that *lags*: its unused rows have not
  yet taken their steps. It stands for the array that dense training would give. To *settle* a table
  is to bring all its rows up to date in place. Tables that share a history of steps are a *group*.

Each primitive has a role, and `HANDLERS` in interpreter.py has one function for each role. To see
what happens to an operation, read that function. It returns the results as any of the three
values, or it declines. An operation that is declined gets dense operands and runs as it was
written. So a program that the handlers do not understand is slow, and is reported, but is right.

The interpreter is free to trace more than is needed, because dead code is removed afterwards. The
handlers lean on that all the time. Above, `2 * table` is still traced whole, and disappears
because the lookup computes its own rows (recipes.py). Likewise a gradient is traced both with a
row for each id and as the few rows of pooled bags (weighting.py), and each consumer takes the form
that suits it. Wherever `Rows` or a `Member` become a whole array, the array goes through a
*mark*, an identity that carries a note (`_core/markers.py`). The report names only the marks that
are not removed as dead code.
"""
