"""The handlers, by the role that `primitives` gives an operation.

A handler takes a scope and a node. It returns a value for each result, or None to pass the node on:
to the next handler, and in the end to JAX, with its operands whole. So a missing handler costs only
speed, and the audit reports it.
"""

from collections.abc import Callable

from jaxopt_ext._core.graph import Node
from jaxopt_ext._sparsify.interpret.handlers import (
    arithmetic,
    branches,
    calls,
    collectives,
    finite,
    holding,
    lagging,
    lazy,
    lookups,
    loops,
    moves,
    optimizers,
    pools,
    products,
    reductions,
    sums,
)
from jaxopt_ext._sparsify.interpret.scope import Scope
from jaxopt_ext._sparsify.primitives import Role

Handler = Callable[[Scope, Node], list | None]

HANDLERS: dict[Role, tuple[Handler, ...]] = {
    Role.ELEMENTWISE: (
        finite.flags,
        arithmetic.by_rows,
    ),
    Role.SUM: (lagging.pass_on, sums.of_rows, sums.into_table, arithmetic.by_rows),
    Role.CAST: (lagging.pass_on, sums.into_narrow_table, arithmetic.by_rows),
    Role.IDENTITY: (lagging.pass_on, arithmetic.by_rows),
    Role.ARRANGEMENT: (arithmetic.by_rows,),
    Role.RESHAPE: (moves.reshape, arithmetic.by_rows),
    Role.CUT: (moves.cut, arithmetic.by_rows, lookups.read, lookups.read_slice),
    Role.JOIN: (lagging.write, moves.join, arithmetic.by_rows, lookups.gradient),
    Role.ALONG: (arithmetic.by_rows,),
    Role.REDUCTION: (
        pools.total,
        reductions.piece_by_piece,
        reductions.across_rows,
        arithmetic.by_rows,
    ),
    Role.PRODUCT: (pools.total, products.of_vectors, products.across_rows, arithmetic.by_rows),
    Role.GATHER: (arithmetic.by_rows, pools.read, lookups.read),
    Role.SCATTER: (
        lagging.write,
        pools.total,
        arithmetic.by_rows,
        arithmetic.in_one_row,
        moves.uncrop,
        lookups.gradient,
    ),
    Role.OPTIMIZER: (optimizers.step,),
    Role.LISTED_ROWS: (lazy.on_listed_rows,),
    Role.LISTED_MASK: (lazy.is_listed,),
    Role.HOLD: (holding.hold,),
    Role.CHECKPOINT: (calls.checkpoint,),
    Role.BRANCHES: (branches.cond,),
    Role.SCAN: (loops.scan,),
    Role.WHILE: (loops.while_loop,),
    Role.SHARD_MAP: (collectives.shard_map,),
    Role.PSUM: (collectives.psum,),
    Role.ROW_AWARE: (collectives.row_aware,),
}
