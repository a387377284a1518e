"""Gives every 64-bit key a row of its own, inside `jit`.

`vocabulary.py` has the public class, and `keys.py` turns ids into keys. `slots.py` is the hash
table, and `native.py` runs it in C on a CPU. `sketch.py` counts the keys that have no row yet.
"""
