"""The arithmetic of a step, which knows nothing of devices or trees."""
