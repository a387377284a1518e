"""Edits to a graph that keep its results, and let tables be written in place."""
