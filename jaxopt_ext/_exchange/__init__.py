"""Looks up and trains a table that is split by rows, at a cost that does not grow with the devices.

XLA's own way gives every device a row for each id of the whole batch. Here a device handles only
the ids of its own part of the batch, and those that the others ask it for.

**A lookup** (lookups.py). Each device merges the repeats among its ids, and sends each distinct id
to the *owner* of its row. The owner reads the row, brings it up to date, and sends it back. Shapes
are static, so there is a fixed *room* for each pair of devices, a little more than evenly spread
ids need. With a room of 2, and two devices that own the rows 0 to 49 and 50 to 99:

    the ids of device 0     [70, 3, 70, 51, 60]
    round 1                 [3, -1] stay on device 0     [51, 60] go to device 1
    round 2                 [-1, -1]                     [70, -1]

What does not fit takes further *rounds*, in a loop that ordinary steps do not enter.

**A gradient** (gradients.py) is a sum of *terms*, each an id with a row. It is held as
`WeightedRows` with a `Transit`: each device has some of the terms, and together they are the whole
gradient, wherever each term lies. So scaling or adding gradients sends nothing, and code that
gathers all the terms is still right. `deliver` moves what fits in one round to the owners. It is
called once, by the first operation that needs the sum of a row's terms.

**A step** (steps.py), like a norm, is not linear in the terms: it needs all terms of a row at once.
Usually all have arrived. If some have not, the step is taken in rounds (rounds.py), each on other
rows, and each with every term of those rows. Since rows do not affect each other, that is the same
step. No buffer ever has to hold the ids of all devices.

**Bags** may be cheaper the other way round (bags.py): every device gets all ids, and sums the rows
that it owns. That sends a row for each bag of the whole batch, and not one for each own id, so it
wins if there are fewer devices than a bag has ids.

Sums are taken in an order that depends only on the ids, so their bits do not vary between runs.
"""
