"""Turns a rule into an Optax transformation, and runs it on each kind of leaf and device."""
