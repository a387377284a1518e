from jaxopt_ext._kernels.shortcuts import read_by_owners  # noqa: F401 FORWARD
