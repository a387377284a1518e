"""Steps to compile, given by their shapes alone, and what to look for in the compiled text."""

import itertools
import math
import re
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.extend.core import jaxpr_as_fun

import jaxopt_ext as jx
from benchmarks.ids import CLICK_BATCH, CLICK_HIDDEN, CLICK_TABLES, CLICK_WIDTH, DLRM_LENGTHS
from jaxopt_ext._kernels import backends, primitive
from jaxopt_ext._row_sparse import from_valid_rows
from tests.sparsify.common import training_step

ROWS, IDS = 2**19, 48
WIDTHS = (1, 10, 33, 64, 128, 1000, 4096)
KINDS = ("dense", "rows", "standard")
DTYPES = ("float32", "bfloat16", "float16")
OPTIMIZERS = {
    "sgd": partial(jx.sgd, 0.1, 0.9, weight_decay=0.01, clip_gradient=1.0),
    "adam": partial(jx.adam, 0.1),
    "adamw": partial(jx.adamw, 0.1, catch_up=False),
    "adadelta": partial(jx.adadelta, 1.0),
    "adagrad": partial(jx.adagrad, 0.1, weight_decay=0.01),
    "ftrl": partial(jx.ftrl, 0.1, l1=0.1),
    "group_ftrl": partial(jx.group_ftrl, 0.1, l1=0.1, warm_start=False),
    "rowwise_adagrad": partial(jx.rowwise_adagrad, 0.1),
    "rowwise_adam": partial(jx.rowwise_adam, 0.1),
}


def program(tx, shapes, dtype=jnp.float32, num_ids=None, applies=True):
    """`(fn, params, state, ids, values)`. The tables are given the same ids."""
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


def matrix(full):
    """Covers each pair of optimizer, kind of kernel and dtype, or if `full` every combination."""
    for i, (name, kind) in enumerate(itertools.product(OPTIMIZERS, KINDS)):
        if full:
            yield from (Cell(name, kind, [dtype] * len(WIDTHS), WIDTHS) for dtype in DTYPES)
        else:
            yield Cell(name, kind, [DTYPES[(i + i // 3) % 3]], [WIDTHS[i % len(WIDTHS)]])


class Cell(NamedTuple):
    """One program, with a table for each pair of dtype and width. 16 bits are rounded."""

    name: str
    kind: str
    dtypes: list
    widths: list

    def program(self):
        lazy, num_ids = self.kind != "standard", None if self.kind == "dense" else IDS
        tx = OPTIMIZERS[self.name](implementation="mosaic", lazy=lazy, stochastic_rounding=True)
        fn, params, _, ids, values = program(tx, [(ROWS, w) for w in self.widths], num_ids=num_ids)

        def cast(arrays):
            return list(map(jax.ShapeDtypeStruct, (x.shape for x in arrays), self.dtypes))

        return fn, cast(params), jax.eval_shape(tx.init, cast(params)), ids, cast(values)


class WholeStep(NamedTuple):
    """A click model's training step, with the default implementation."""

    tables: int
    widths: tuple  # Taken in turn.
    clips: bool = False
    has_bags: bool = False

    def program(self):
        """`(fn, params, state, ids)`."""

        def loss(params, ids):
            pairs = zip(params["tables"], ids, strict=True)
            x = jnp.concatenate([table[i].sum(1) for table, i in pairs], axis=1)
            for weights, bias in params["layers"]:
                x = jax.nn.relu(x) @ weights + bias
            return optax.sigmoid_binary_cross_entropy(x[:, 0], ids[0][:, 0] % 2).mean()

        def floats(*shape):
            return jax.ShapeDtypeStruct(shape, jnp.float32)

        tables = list(map(floats, CLICK_TABLES[-self.tables :], itertools.cycle(self.widths)))
        layers = itertools.pairwise([sum(x.shape[1] for x in tables), *CLICK_HIDDEN, 1])
        params = {"tables": tables, "layers": [(floats(m, n), floats(n)) for m, n in layers]}
        lengths = DLRM_LENGTHS[: self.tables] if self.has_bags else [1] * self.tables
        ids = [jax.ShapeDtypeStruct((CLICK_BATCH, n), jnp.int32) for n in lengths]
        tx = jx.adam(0.1)
        if self.clips:
            tx = optax.chain(optax.clip_by_global_norm(1.0), tx)
        return training_step(loss, tx), params, jax.eval_shape(tx.init, params), ids


WHOLE_STEPS = [
    WholeStep(1, (64,)),
    WholeStep(1, (10,), clips=True, has_bags=True),
    WholeStep(2, (32,)),
    WholeStep(2, (32,), clips=True, has_bags=True),
    WholeStep(2, (32, 10), clips=True),
    WholeStep(26, (CLICK_WIDTH,), clips=True),
    WholeStep(26, (CLICK_WIDTH, 10), clips=True, has_bags=True),
]


def reasons_for_no_kernel(fn, *args, sharding=None):
    """Lowers `fn` for a GPU, checks that it has no kernel, and returns what `explain` would say."""
    record, jaxpr = backends.Record(), jx.jit(fn).trace(*args).jaxpr
    types = [jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding) for x in jaxpr.in_avals]
    traced = jax.jit(jaxpr_as_fun(primitive.as_audited(jaxpr, record))).trace(*types)
    assert not launches(traced.lower(lowering_platforms=("cuda",)).as_text())
    return " ".join(choice.reason for choices in record.choices.values() for choice in choices)


def result_shapes(text, operations, dtype=r"\w"):
    """Of each array that one of `operations` gives in HLO text."""
    results = re.findall(rf" = (.*?) (?:{operations})(?:-start)?\(", text)
    shapes = [shape for result in results for shape in re.findall(rf"{dtype}\[([\d,]*)\]", result)]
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
    """The number of kernels in HLO or StableHLO text."""
    return len(re.findall(r'(?:custom_call_target="|custom_call @)mosaic_gpu', text))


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
