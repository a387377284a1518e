from jaxopt_ext._rules.formula import dependence as dependence  # noqa: F401 FORWARD
