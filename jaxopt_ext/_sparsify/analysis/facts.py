# ruff: noqa: I001
from jaxopt_ext._sparsify.analysis.aliases import is_free  # noqa: F401 FORWARD
from jaxopt_ext._sparsify.analysis.aliases import storage  # noqa: F401 FORWARD
from jaxopt_ext._sparsify.analysis.ranges import is_zero  # noqa: F401 FORWARD
