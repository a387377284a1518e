"""The functions that `HANDLERS` in interpreter.py lists, grouped by kind of operation."""
