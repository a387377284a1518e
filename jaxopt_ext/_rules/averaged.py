from jaxopt_ext._rules.wrappers import Averaged as Averaged  # noqa: F401 FORWARD
from jaxopt_ext._rules.wrappers import AveragedEntry as Entry  # noqa: F401 FORWARD
from jaxopt_ext._rules.wrappers import AveragedScalars as Hyperparameters  # noqa: F401 FORWARD
