"""Runs a graph, with rows in the place of each table's gradient."""
