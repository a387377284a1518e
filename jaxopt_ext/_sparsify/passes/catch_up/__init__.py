"""Passes that keep a step with `catch_up` on the dense optimizer's path.

A stored table means nothing without the state that tells how far its rows lag. So it may only go
where that state goes too, and any other use must see its position.

scaling      a scale that is chained after a step is folded into it
routes       how arrays are passed on unchanged
lag          that state, and whether it takes the same route
stored       which variables hold a stored table, and what reads them
faults       what keeps a table from lagging; its step is then made dense, and reported
writes       rows are settled before they are written
positions    the pass itself
editing      the changes to a graph that these need
"""
