"""Turns a rule into an Optax transformation: its options, its state and its step."""
