"""Reads a graph, and changes nothing: its tables, their gradients, and their bags."""
