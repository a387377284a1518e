# ruff: noqa: I001
from jaxopt_ext._sparsify.analysis.aliases import is_free  # noqa: F401 FORWARD
from jaxopt_ext._sparsify.analysis.aliases import is_stored  # noqa: F401 FORWARD
from jaxopt_ext._sparsify.analysis.aliases import scalar_behind  # noqa: F401 FORWARD
from jaxopt_ext._sparsify.analysis.aliases import storage  # noqa: F401 FORWARD
from jaxopt_ext._sparsify.analysis.aliases import widens  # noqa: F401 FORWARD
from jaxopt_ext._sparsify.analysis.patterns import clipped_around_zero  # noqa: F401 FORWARD
from jaxopt_ext._sparsify.analysis.patterns import squared  # noqa: F401 FORWARD
from jaxopt_ext._sparsify.analysis.ranges import bounds  # noqa: F401 FORWARD
from jaxopt_ext._sparsify.analysis.ranges import is_constant  # noqa: F401 FORWARD
from jaxopt_ext._sparsify.analysis.ranges import is_zero  # noqa: F401 FORWARD
from jaxopt_ext._sparsify.analysis.ranges import trusted_bounds  # noqa: F401 FORWARD
