from jaxopt_ext._rules.wrappers import Decoupled as Decoupled  # noqa: F401 FORWARD
from jaxopt_ext._rules.wrappers import DecoupledEntry as Entry  # noqa: F401 FORWARD
