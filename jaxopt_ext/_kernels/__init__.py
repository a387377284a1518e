"""Runs a rule on arrays: the primitives, the choice of backend, and the backends."""
