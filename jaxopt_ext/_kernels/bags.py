from jaxopt_ext._kernels.leaf import Bags  # noqa: F401 FORWARD
