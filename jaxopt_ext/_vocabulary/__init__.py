"""Gives every 64-bit key a row of its own, inside `jit`.

`vocabulary.py` has the public class, and `keys.py` the form and the hashes of keys. `slots.py` is
the hash table, which `growth.py` enlarges. `sketch.py` counts the keys that have no row yet.
"""
