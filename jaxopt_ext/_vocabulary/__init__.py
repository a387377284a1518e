"""A row of its own for every 64-bit key, inside `jit`.

keys        their form, and their hashes       slots     where a key lives
sketch      counting sightings                 growth    moving to more slots
vocabulary  what users see
"""
