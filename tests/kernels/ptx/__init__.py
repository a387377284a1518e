"""Runs the machine code that Mosaic GPU makes for an H100 on the CPU, with NumPy.

The interpreter runs a kernel's source. This runs what the compiler made of it, thread by
thread, and so also sees races, stray addresses and the GPU's own treatment of NaN.

parser          PTX text to instructions
instructions    what each computes; add one here when a new JAX emits it
memory          loads and stores, with their checks
machine         threads, branches and barriers
gpu             makes JAX's CPU take the GPU's path, with this in the place of the card
checks          what is run
"""
