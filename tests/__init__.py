"""A package, so that it wins over the stray `tests` packages that some wheels install."""

import gc

# Tracing makes so many objects that the usual threshold costs a twentieth of the time. This is
# here, so that it also holds in the processes that tests start.
gc.set_threshold(200_000, 50, 100)
