"""Which variables share memory, and which are in memory at all once XLA has fused the program."""

from jax import lax

from jaxopt_ext._core.graph import Node, Variable
from jaxopt_ext._sparsify.primitives import MOVES, POINTWISE, Role, Trait, has, role

_COMPUTED = POINTWISE | {Role.ALONG, Role.REDUCTION, Role.PRODUCT}


def is_free(node: Node) -> bool:
    """Returns whether its result is an alias of its operand, as that of a reshape is."""
    kind = role(node)
    if kind == Role.CAST:
        return node.inputs[0].aval.dtype == node.outputs[0].aval.dtype
    if kind in (Role.ARRANGEMENT, Role.RESHAPE):
        return node.primitive is not lax.transpose_p and node.inputs[0].size == node.outputs[0].size
    return kind == Role.IDENTITY


def storage(variable: Variable) -> Variable:
    """Returns the earliest variable that shares its memory."""
    while (node := variable.maker) and is_free(node):
        variable = node.inputs[0]
    return variable


def is_stored(variable: Variable) -> bool:
    """Returns whether it is in memory in any case, unlike arithmetic that XLA may fuse away."""
    node = storage(variable).maker
    if node is None:
        return True
    if role(node) in MOVES:
        return bool(node.inputs[0].shape) and is_stored(node.inputs[0])
    return role(node) not in _COMPUTED and not node.site.backward


def scalar_behind(variable: Variable) -> Variable | None:
    """Returns the scalar of which `variable` is a broadcast, if it is one."""
    while (node := variable.maker) and (has(node, Trait.BROADCAST) or is_free(node)):
        variable = node.inputs[0]
    return None if variable.shape else variable


def widens(node: Node) -> bool:
    """Returns whether it casts floats, without loss, to float32 or wider."""
    if role(node) != Role.CAST or not (node.inputs[0].is_float and node.outputs[0].is_float):
        return False
    old, new = node.inputs[0].aval.dtype, node.outputs[0].aval.dtype
    return new.itemsize >= max(4, old.itemsize)
