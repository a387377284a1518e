"""Runnable examples: `python -m examples.wordnet`, and so on."""
