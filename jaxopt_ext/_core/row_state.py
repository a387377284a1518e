from jaxopt_ext._core.trees import RowState as RowState  # noqa: F401 FORWARD
