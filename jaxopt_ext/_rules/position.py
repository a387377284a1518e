from jaxopt_ext._rules.catch_up import PARAM as PARAM  # noqa: F401 FORWARD
from jaxopt_ext._rules.catch_up import PositionState as PositionState  # noqa: F401 FORWARD
from jaxopt_ext._rules.catch_up import position as position  # noqa: F401 FORWARD
