from jaxopt_ext._sparsify.interpret.rows import Flat as Flat
from jaxopt_ext._sparsify.interpret.rows import in_rows_of as in_rows_of
