from jaxopt_ext._sparsify.passes.fusion import factor_of  # noqa: F401 FORWARD
