"""Rewrites a dense program so that the gradient of each lookup is held as rows."""
