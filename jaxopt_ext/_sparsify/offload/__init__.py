"""Turns a program's operations on tables into calls to the host. `_host/` explains the method.

`programs.py` puts that around a jitted function, and keeps the handles of its arguments up to date.
`interpreter.py` walks the function's jaxpr with a `HostArray` in the place of each such table, and
`operations.py` has the operations that a `HostArray` can take. Any other is refused by name.
"""
