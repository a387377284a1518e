"""All of `lax`, as functions of a table `[rows, width]` whose elements lie between 0 and 1."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


def along(axis):
    """The operations that take an axis, on that one."""

    def pad(t, config):
        return lax.pad(t, 0.5, [config if a == axis else (0, 0, 0) for a in range(2)])

    def window(t, start, op):
        return lax.reduce_window(t, start, op, (2 - axis, 1 + axis), (1, 1), "SAME")

    def product(t):
        weights = jnp.cos(jnp.arange(t.shape[axis] * 3.0)).reshape(-1, 3)
        return lax.dot_general(t, weights, (((axis,), (0,)), ((), ())))

    def at_one(t):
        return t.at[:, 1] if axis else t.at[1]

    def at_many(t):
        return t.at[:, np.array([0, 2, 2])] if axis else t.at[np.array([0, 2, 2])]

    def part(t, size=2):
        return lax.slice_in_dim(t, 0, size, axis=axis)

    def on_a_few(function):  # The derivatives of these take minutes to compile on more.
        return lambda t: lax.concatenate([function(part(t, 4), axis), t], axis)

    def beside(t, reduced):
        return t * jnp.expand_dims(reduced, axis)

    def start(t):
        return (t[0, 0] > 0.5).astype(int)

    operations = {
        "slice": lambda t: lax.slice_in_dim(t, 1, None, axis=axis),
        "strided slice": lambda t: lax.slice_in_dim(t, 1, None, 2, axis),
        "dynamic_slice": lambda t: lax.dynamic_slice_in_dim(t, start(t), t.shape[axis] - 1, axis),
        "dynamic_update_slice": lambda t: lax.dynamic_update_slice_in_dim(
            t, jnp.ones_like(part(t)), start(t), axis
        ),
        "rev": lambda t: lax.rev(t, (axis,)),
        "roll": lambda t: jnp.roll(t, 1, axis),
        "pad": lambda t: pad(t, (1, 2, 0)),
        "interior pad": lambda t: pad(t, (-1, 1, 1)),
        "concatenate": lambda t: lax.concatenate([jnp.zeros_like(part(t, 1)), t], axis),
        "doubled": lambda t: lax.concatenate([t, t * t], axis),
        "split": lambda t: lax.split(t, (1, t.shape[axis] - 1), axis)[1],
        "stack": lambda t: jnp.stack([t, 2 * t], 1 + axis),
        "tile": lambda t: jnp.tile(t, (2 - axis, 1 + axis)),
        "repeat": lambda t: jnp.repeat(t, 2, axis),
        "gather": lambda t: jnp.take(t, np.array([3, 0, 1, 1]), axis),
        "sort": lambda t: lax.sort(t, axis),
        "sort_key_val": lambda t: lax.sort_key_val(-t, t * t, axis)[1],
        "top_k": lambda t: jnp.moveaxis(lax.top_k(jnp.moveaxis(t, axis, 1), 2)[0], 1, axis),
        "associative_scan": on_a_few(lambda t, axis: lax.associative_scan(jnp.add, t, axis=axis)),
        "fft": lambda t: jnp.fft.fft(t, axis=axis).real / t.shape[axis],
        "softmax": lambda t: jax.nn.softmax(t, axis),
        "norm": lambda t: t / jnp.linalg.norm(t, axis=axis, keepdims=True),
        "dot_general": lambda t: product(t) if axis else t * product(t)[:, 0] / len(t),
        "reduce_window_sum": lambda t: window(t, 0.0, lax.add),
        "reduce_window_max": lambda t: window(t, -np.inf, lax.max),
        "reduce": lambda t: beside(
            t, lax.reduce(part(t), 0.0, lambda a, b: jnp.maximum(a, b), [axis])
        ),
        "argmax": lambda t: beside(t, lax.argmax(t, axis, np.int32) % 2),
        "iota": lambda t: t * (lax.broadcasted_iota(np.int32, t.shape, axis) % 3),
        "reduce_prod": lambda t: beside(t, lax.reduce_prod(part(t), (axis,))),
        "reduce_sum": lambda t: beside(t, lax.reduce_sum(t, (axis,)) / t.shape[axis]),
        "reduce_max": lambda t: beside(t, lax.reduce_max(t, (axis,))),
        "reduce_or": lambda t: beside(t, lax.reduce_or(t > 0.8, (axis,))),
        "cumsum": lambda t: lax.cumsum(t, axis) / t.shape[axis],
        "cumprod": on_a_few(lax.cumprod),
        "cummax": on_a_few(lax.cummax),
        "cummin": on_a_few(lax.cummin),
        "cumlogsumexp": on_a_few(lax.cumlogsumexp),
        "apply": lambda t: t * at_one(lax.stop_gradient(t)).apply(jnp.negative),
        "scattered": lambda t: jnp.zeros_like(t).at[::-1].add(t),
    }
    for method in ("set", "add", "subtract", "multiply", "min", "max"):
        operations[f"{method} one"] = lambda t, m=method: getattr(at_one(t), m)(
            0.5, unique_indices=True
        )
        operations[f"{method} many"] = lambda t, m=method: getattr(at_many(t), m)(0.5)
    return {f"{name}, axis {axis}": operation for name, operation in operations.items()}


def convolved(t):
    return lax.conv(t[:, None], jnp.ones((1, 1, 2)), (1,), "SAME")[:, 0]


def solved(t):
    matrix = jnp.eye(t.shape[1]) + 0.01
    return lax.linalg.triangular_solve(matrix, t, lower=True)


def doubled_by_callback(t):
    return t * jax.pure_callback(
        np.negative, jax.typeof(t), lax.stop_gradient(t), vmap_method="sequential"
    )


@jax.custom_vjp
def straight_through(t):
    return jnp.round(t)


straight_through.defvjp(lambda t: (jnp.round(t), None), lambda _, g: (g,))

OTHERS = {
    "acosh": lambda t: lax.acosh(2 + t),
    "integer_pow": lambda t: lax.integer_pow(t, 3),
    "clamp": lambda t: lax.clamp(0.3, t, 0.7),
    "select_n": lambda t: lax.select_n((t * 3).astype(int), t, -t, t * t),
    "reduce_precision": lambda t: lax.reduce_precision(t, 5, 10),
    "float8": lambda t: t + t.astype(jnp.float8_e4m3fn).astype(t.dtype),
    "bitcast": lambda t: t * (lax.bitcast_convert_type(t, np.int32) >> 20 & 1),
    "broadcast": lambda t: lax.broadcast_in_dim(t, (len(t), 2, t.shape[1]), (0, 2)),
    "squeeze": lambda t: lax.squeeze(t[:, :1], (1,)),
    "transpose": lambda t: jnp.sin(t.T).T,
    "halved rows": lambda t: t.reshape(len(t) * 2, -1),
    "paired rows": lambda t: t.reshape(len(t) // 2, -1),
    "folded rows": lambda t: t.reshape(len(t), 2, -1),
    "reshape with dimensions": lambda t: lax.reshape(t, t.shape, (1, 0)),
    "conv": convolved,
    "triangular_solve": solved,
    "callback": doubled_by_callback,
    "relu": lambda t: jax.nn.relu(t - 0.5),
    "softplus": jax.nn.softplus,
    "custom_vjp": straight_through,
    "checkpoint": jax.checkpoint(jnp.sin),
    "cond": lambda t: lax.cond(t[0, 0] > 0.5, jnp.sin, jnp.square, t),
    "switch": lambda t: lax.switch((t[0, 0] * 3).astype(int), [jnp.sin, jnp.exp, jnp.abs], t),
    "scan": lambda t: lax.scan(lambda t, _: (jnp.sin(t), None), t, length=2)[0],
    "map": lambda t: lax.map(jnp.sin, t),
    "while_loop": lambda t: (
        t * lax.while_loop(lambda t: t.max() > 0.5, jnp.sin, lax.stop_gradient(t))
    ),
    "dropout": lambda t: t * jax.random.bernoulli(jax.random.key(0), 0.5, t.shape),
}


def elementwise():
    """Each function with a primitive of its name that takes one table, or two, and gives one."""
    table, found = jax.ShapeDtypeStruct((4, 2), np.float32), {}
    for name in dir(lax):
        if not (hasattr(lax, f"{name}_p") and callable(function := getattr(lax, name))):
            continue
        for call in (lambda t, f=function: f(t), lambda t, f=function: f(t, 1 - t / 2)):
            operation = lambda t, call=call: t * jnp.real(call(t))
            try:
                if jax.eval_shape(operation, table).shape == table.shape:
                    found.setdefault(name, operation)
            except Exception:
                continue
    not_finite = ("acosh", "polygamma", "zeta")  # Between 0 and 1.
    with_an_axis = ("cum", "sort", "stack")
    return {k: x for k, x in found.items() if not k.startswith(not_finite + with_an_axis)}


def differentiable(operation):
    """Or else one that multiplies by its result."""
    try:
        jax.eval_shape(
            jax.grad(lambda t: operation(t).sum()), jax.ShapeDtypeStruct((8, 4), np.float32)
        )
    except NotImplementedError:
        return lambda t: t * operation(lax.stop_gradient(t))
    return operation


def in_sums(operations, count=5):
    """Several at a time, since each step takes a second to compile."""
    names = list(operations)
    groups = [names[start : start + count] for start in range(0, len(names), count)]

    def total(group):
        return lambda t: sum(differentiable(operations[name])(t) for name in group) / len(group)

    return {" + ".join(group): total(group) for group in groups}


OPERATIONS = dict(sorted((in_sums(elementwise()) | along(0) | along(1) | OTHERS).items()))
