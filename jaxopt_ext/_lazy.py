"""`lazy`: a stock Optax optimizer on the listed rows."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxopt_ext._chain import accepting_row_sparse
from jaxopt_ext._core.trees import PyTreeDef, owner
from jaxopt_ext._sparsify.primitives.listed import on_listed_rows_p


def lazy(tx: optax.GradientTransformation) -> optax.GradientTransformationExtraArgs:
    """Runs an elementwise Optax optimizer, such as Lion or RMSProp, on the rows that are used.

    Other rows keep their weights and state, so training differs from that of `tx` alone. A dense
    gradient updates every row. An optimizer that takes a norm over the table, such as LAMB, still
    reads all of it, and a warning says so. So does an accumulator, such as `optax.MultiSteps`,
    which would lose updates if it skipped rows.

    Args:
        tx: The Optax transformation.

    Returns:
        An Optax transformation with the state of `tx`.

    Example:
        >>> import jax.numpy as jnp, optax, jaxopt_ext as jx
        >>> tx, table = jx.lazy(optax.lion(0.25, weight_decay=1.0)), jnp.ones(3)
        >>> grad = jx.RowSparse([1], jnp.ones(1), num_rows=3)
        >>> jx.step(tx, grad, tx.init(table), table)[0].tolist()
        [1.0, 0.5, 1.0]
    """
    inner = optax.with_extra_args_support(tx)

    def update(
        grads: optax.Updates, state: optax.OptState, params: optax.Params = None, **extra_args: Any
    ) -> tuple[Any, Any]:
        updates, new_state = inner.update(grads, state, params, **extra_args)
        structure: PyTreeDef
        state_structure: PyTreeDef
        entries, structure = jax.tree.flatten_with_path(grads)
        outputs = structure.flatten_up_to(updates)
        old = dict(jax.tree.leaves_with_path(state))
        new, state_structure = jax.tree.flatten_with_path(new_state)
        leaves = dict(new)
        owned: dict[Any, list[Any]] = {path: [] for path, _ in entries}
        for path in leaves:
            parameter = owner(path, owned)
            if parameter is not None and path in old:
                owned[parameter].append(path)
        for i, (path, grad) in enumerate(entries):
            shape = jnp.shape(grad)
            paths = [p for p in owned[path] if jnp.shape(leaves[p]) == jnp.shape(old[p]) == shape]
            if shape:
                before = (jnp.asarray(old[p], leaves[p].dtype) for p in paths)
                outputs[i], *after = on_listed_rows_p.bind(
                    grad, outputs[i], *(leaves[p] for p in paths), *before
                )
                leaves.update(zip(paths, after, strict=True))
        return structure.unflatten(outputs), state_structure.unflatten(leaves.values())

    return optax.GradientTransformationExtraArgs(tx.init, accepting_row_sparse(update))
