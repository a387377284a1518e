"""One file for each family of optimizers: its formula, its state and its constructors."""
