"""GPU kernels that move the data of an optimizer's step. They are internal to jaxopt_ext.

The arithmetic is passed in, so one kernel serves every optimizer. Take a step on rows, with the ids
[7, 2, 7]. XLA sorts the ids into the *runs* 2: [1] and 7: [0, 2], and leaves the gradient's rows
where they are. In the kernel, a few threads take each run. They sum its rows of the gradient, load
that row of the table and of each slot, apply the rule, and store the results in place. No two
threads write one element, so there are no atomics, and every run gives the same bits.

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
