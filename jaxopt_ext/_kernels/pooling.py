from jaxopt_ext._kernels.shortcuts import norms_p, pool, squared_norm  # noqa: F401 FORWARD
