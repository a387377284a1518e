"""GPU kernels that move the data of an optimizer step. The arithmetic is passed in as a function.

Internal to jaxopt_ext. From the top down:

update, norm          the kernels
sums, runs            the sums of repeated ids; the sort that finds them
elementwise, scalars  a rule and its numbers, inside a kernel
operations            what a rule may do
walk                  a rule along a row or group of any width
tiling                which thread takes which elements
launch                one kernel for several leaves, and for a batch
threads               what a kernel can do; `gpu` does it with Mosaic GPU, `interpreter` on a CPU
"""

from pallas_kernels.norm import squared_norms
from pallas_kernels.tiling import drawback, refusal
from pallas_kernels.update import run

__all__ = ["drawback", "refusal", "run", "squared_norms"]
