# ruff: noqa: I001
from jaxopt_ext._sparsify.primitives.picks import Piece  # noqa: F401 FORWARD
from jaxopt_ext._sparsify.primitives.picks import Place  # noqa: F401 FORWARD
