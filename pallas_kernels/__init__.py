"""GPU kernels that move the data of an optimizer's step. They are internal to jaxopt_ext.

The arithmetic, or *rule*, is passed in, so one kernel serves every optimizer. A *leaf* is one
parameter of a model, and its *slots* are the optimizer's state for it, such as Adam's moments. A
*row slot* has only one number for each row. A *group* is the elements that a rule reduces together,
such as a row in row-wise Adagrad.

Take a step on rows, with the ids [7, 2, 7]. XLA sorts them into *runs* of equal ids: the run of 2
has the gradient's row 1, and the run of 7 has its rows 0 and 2. Those rows stay where they are. In
the kernel, a few threads take each run. They sum its rows of the gradient, load its id's row of the
table and of each slot, apply the rule, and store the results in place. No two threads write one
element, so there are no atomics, and the same inputs always give the same bits.

Each file uses only those below it:

update        the kernel of a step
sums          the sums of repeated rows, and the kernel for their norm
runs          the sort that finds repeated ids
tiling        which thread takes which elements
launch        one launch for several leaves, and for a batch
operations    the arithmetic that a rule may use
threads       what a kernel can do; `gpu` implements it with Mosaic GPU, `interpreter` on a CPU
"""

from pallas_kernels.sums import squared_norms
from pallas_kernels.tiling import drawback, refusal
from pallas_kernels.update import run

__all__ = ["drawback", "refusal", "run", "squared_norms"]
