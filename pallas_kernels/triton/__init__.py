"""The Triton backend: every rule, on leaves of any shape."""

from pallas_kernels.triton.launch import knows_card
from pallas_kernels.triton.tiling import refusal
from pallas_kernels.triton.update import run

__all__ = ["knows_card", "refusal", "run"]
