from jaxopt_ext._engine.optimizer import step as step  # noqa: F401 FORWARD
