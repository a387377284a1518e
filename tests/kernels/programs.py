"""Steps to compile, given by their shapes alone, and what to look for in the compiled text."""

import math
import re
from functools import partial

import jax
import jax.numpy as jnp

import jaxopt_ext as jx
from jaxopt_ext._row_sparse import from_valid_rows

OPTIMIZERS = {
    "sgd": partial(jx.sgd, 0.1, 0.9, weight_decay=0.01, clip_gradient=1.0),
    "adam": partial(jx.adam, 0.1),
    "adamw": partial(jx.adamw, 0.1, catch_up=True),
    "adadelta": partial(jx.adadelta, 1.0),
    "adagrad": partial(jx.adagrad, 0.1, weight_decay=0.01),
    "ftrl": partial(jx.ftrl, 0.1, l1=0.1, warm_start=True),
    "group_ftrl": partial(jx.group_ftrl, 0.1, l1=0.1),
    "rowwise_adagrad": partial(jx.rowwise_adagrad, 0.1),
    "rowwise_adam": partial(jx.rowwise_adam, 0.1),
}


def program(tx, shapes, dtype=jnp.float32, num_ids=None, applies=True):
    """`(fn, params, state, ids, values)`. The tables share their ids, and so one sort."""
    params = [jax.ShapeDtypeStruct(shape, dtype) for shape in shapes]
    ids, values = None, params
    if num_ids is not None:
        ids = jax.ShapeDtypeStruct((num_ids,), jnp.int32)
        values = [jax.ShapeDtypeStruct((num_ids, *shape[1:]), dtype) for shape in shapes]

    def fn(params, state, ids, grads):
        if ids is not None:
            grads = [from_valid_rows(ids, x, len(p)) for x, p in zip(grads, params, strict=True)]
        if applies:
            return jx.step(tx, grads, state, params)
        updates, state = tx.update(grads, state, params)
        return [p + u for p, u in zip(params, updates, strict=True)], state

    return fn, params, jax.eval_shape(tx.init, params), ids, values


def result_shapes(text, operations):
    """Of each array that one of `operations` gives in HLO text."""
    results = re.findall(rf" = (.*?) (?:{operations})(?:-start)?\(", text)
    shapes = [shape for result in results for shape in re.findall(r"\w\[([\d,]*)\]", result)]
    return [tuple(int(n) for n in shape.split(",") if n) for shape in shapes]


def largest_result(text, operations):
    """The elements of the largest of them."""
    return max(map(math.prod, result_shapes(text, operations)), default=0)


def largest_collective(text):
    return largest_result(
        text, "all-gather|all-reduce|all-to-all|reduce-scatter|collective-permute"
    )


def operations(text):
    """Those of a compiled program that a GPU has to launch."""
    launched = "fusion|custom-call|sort|copy|while|conditional|scatter|call"
    return re.findall(
        rf"^.* = .*? (?:{launched})\(.*$", text[text.index("\nENTRY") :], re.MULTILINE
    )


def launches(text):
    """The backend of each kernel in HLO or StableHLO text."""
    return re.findall(r'(?:custom_call_target="|custom_call @)\S*?(triton|mosaic)', text)


def passes(text, size):
    """How often a compiled program reads or writes an array of that many elements.

    The small kernels that sum long runs of one id are left out: they skip all other rows.
    """
    entry = text[text.index("\nENTRY") :]
    results = dict(re.findall(r"(%\S+) = (\w+\[[\d,]*\])", entry))
    count = 0
    for line in operations(text):
        made, operands = re.search(r" = (.*?) [\w-]+\((.*?)\)", line).groups()
        given = " ".join(results.get(name, "") for name in re.findall(r"%[\w.-]+", operands))
        shapes = re.findall(r"\[([\d,]+)\]", f"{made} {given}")
        if "sum_repeats" not in line:
            count += sum(math.prod(map(int, shape.split(","))) == size for shape in shapes)
    return count
