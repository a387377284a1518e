from jaxopt_ext._kernels.xla import window_sums as sums  # noqa: F401 FORWARD
