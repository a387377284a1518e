"""GPU kernels that run any optimizer rule. Internal: use them through `jaxopt_ext`."""
