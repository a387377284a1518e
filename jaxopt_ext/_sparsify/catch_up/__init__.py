"""Passes that keep a step with `catch_up` on the dense optimizer's path.

scaling      a scale that is chained after a step is folded into it
tables       where a stored table goes
lag          the state that tells how far its rows lag there
positions    reads see the position, and rows are settled before they are written
editing      the changes to a graph that these need

Where none of that is enough, a step is made dense, and the audit reports it.
"""
