from jaxopt_ext._rules.formula import as_float as as_float  # noqa: F401 FORWARD
from jaxopt_ext._rules.formula import as_fraction as as_fraction  # noqa: F401 FORWARD
from jaxopt_ext._rules.formula import evaluate as evaluate  # noqa: F401 FORWARD
from jaxopt_ext._rules.formula import value_at as at  # noqa: F401 FORWARD
