from jaxopt_ext._sparsify.interpret.interpreter import Boundary as Boundary
from jaxopt_ext._sparsify.interpret.interpreter import Deferral as Deferral
