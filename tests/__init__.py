"""A package, so that it wins over the stray `tests` packages that some wheels install."""
