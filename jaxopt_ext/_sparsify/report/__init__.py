"""Tells the user what stayed dense, and what a step costs."""
