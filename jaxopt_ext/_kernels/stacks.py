from jaxopt_ext._kernels.leaf import with_one_row_axis  # noqa: F401 FORWARD
