"""The Triton backend: every rule, on leaves of any shape."""

from pallas_kernels.triton.launch import knows_card
from pallas_kernels.triton.norm import squared_norm
from pallas_kernels.triton.tiling import drawback, refusal
from pallas_kernels.triton.update import run

__all__ = ["drawback", "knows_card", "refusal", "run", "squared_norm"]
