"""Lets a table's rows lag from one call to the next, where no reader can tell.

arrays      what the user holds in the place of such a table, and how it settles when it is read
operands    from those arrays to what a program takes, and back
programs    compiling a function for the groups that it is given, and calling it
jit         `jx.jit`: the arguments and options of `jax.jit`, around those programs
"""
