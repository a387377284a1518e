"""Trajectories recorded from other frameworks, and the optimizers that must reproduce them."""

import json
from dataclasses import dataclass, field
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxopt_ext as jx
from tests.compare import assert_allclose, assert_array_equal

_CLIPPED_DECAY = "MXNet's Adam clips the weight decay together with a sparse gradient"
_EPS_OUTSIDE = "this Adagrad adds a large eps outside the square root"
INEXPRESSIBLE = {
    "caffe2/sparse_adagrad_plain": _EPS_OUTSIDE,
    "caffe2/sparse_adagrad_wd_schedule": _EPS_OUTSIDE,
    "pytorch/adagrad_sparse_big_eps": _EPS_OUTSIDE,
    "mxnet/adam_lazy_all": _CLIPPED_DECAY,
    "mxnet/adam_lazy_schedule": _CLIPPED_DECAY,
    "mxnet/adam_lazy_empty_step": _CLIPPED_DECAY,
    "mxnet/adam_standard_all": _CLIPPED_DECAY,
    "paddle/adam_standard_repeats_big_eps": "Paddle scales a large eps for unlisted rows only",
    "paddle/adam_lazy_empty_step": "Paddle does not count a step without ids",
}

# Our name for each recorded state.
_FIELDS = {
    "trace": ("mom", "momentum_buffer"),
    "mu": ("mean", "moment1", "moment_1", "exp_avg"),
    "nu": ("var", "moment2", "moment_2", "exp_avg_sq"),
    "sum_of_squares": ("n", "history", "sum", "moment"),
    "linear": ("z",),
    "avg_squared_grad": ("avg_squared_grad", "acc_g", "square_avg", "moment"),
    "avg_squared_update": ("avg_squared_update", "acc_delta", "moment_delta"),
}


@dataclass(frozen=True)
class Case:
    name: str  # "framework/recording"
    recording: dict = field(repr=False, compare=False)

    @property
    def framework(self):
        return self.name.split("/")[0]

    @property
    def sparse(self):
        return "ids" in self.recording["steps"][0]


RECORDINGS = [
    Case(f"{path.stem}/{recording['name']}", recording)
    for path in sorted((Path(__file__).parent / "data").glob("*.json"))
    for recording in json.loads(path.read_text())["cases"]
]
CASES = [case for case in RECORDINGS if case.name not in INEXPRESSIBLE]


def _adam_b(constructor, rate, b1, b2, eps, **keywords):
    """Adam with `eps` added before the bias correction."""
    return constructor(
        rate, b1, b2, lambda count: eps / jnp.sqrt(1 - b2 ** (count + 1)), **keywords
    )


def _mxnet(optimizer, h, rate, **keywords):
    wd, lazy = h["wd"], h.get("lazy_update", True)
    scaled = {"rescale_grad": h["rescale_grad"], "clip_gradient": h["clip_gradient"], **keywords}
    decayed = lambda tx, by: optax.chain(tx, optax.add_decayed_weights(-by)) if by else tx
    match optimizer:
        case "sgd":
            momentum = h["momentum"] or None
            return jx.sgd(rate, momentum, weight_decay=wd, lr_in_momentum=True, lazy=lazy, **scaled)
        case "adam" if wd:
            adam = _adam_b(jx.adam, rate, h["beta1"], h["beta2"], h["epsilon"], **keywords)
            scale, clip = optax.scale(h["rescale_grad"]), optax.clip(h["clip_gradient"])
            return optax.chain(scale, optax.add_decayed_weights(wd), clip, adam)
        case "adam":
            return _adam_b(jx.adam, rate, h["beta1"], h["beta2"], h["epsilon"], lazy=lazy, **scaled)
        case "adagrad":
            return decayed(jx.adagrad(rate, 0.0, h["eps"], **scaled), h["learning_rate"] * wd)
        case "adadelta":
            return decayed(jx.adadelta(1.0, h["rho"], h["epsilon"], **scaled), wd)
        case "ftrl":
            return jx.ftrl(rate, h["beta"], h["lamda1"], wd, warm_start=False, **scaled)


def _paddle(optimizer, h, rate, **keywords):
    keywords["weight_decay"] = h.get("weight_decay", 0.0)
    if optimizer == "Adadelta":
        return jx.adadelta(rate, h["rho"], h["epsilon"], **keywords)
    adam = {"Adam": jx.adam, "AdamW": jx.adamw}[optimizer]
    lazy = h.get("lazy_mode", False)
    return adam(rate, h["beta1"], h["beta2"], h["epsilon"], lazy=lazy, **keywords)


def _caffe2(optimizer, h, rate, **keywords):
    match optimizer:
        case "Ftrl" | "SparseFtrl":
            return jx.ftrl(
                rate, h["beta"], h["lambda1"], h["lambda2"], warm_start=False, **keywords
            )
        case "GFtrl":
            return jx.group_ftrl(
                rate, h["beta"], h["lambda1"], h["lambda2"], warm_start=False, axis=0, **keywords
            )
        case "Adadelta" | "SparseAdadelta":
            return jx.adadelta(rate, h["decay"], h["epsilon"], **keywords)
        case "RowWiseSparseAdagrad":
            decay = h["weight_decay"]
            return jx.rowwise_adagrad(rate, h["epsilon"], weight_decay=decay, **keywords)
        case "RowWiseSparseAdam":
            return _adam_b(jx.rowwise_adam, rate, h["beta1"], h["beta2"], h["epsilon"], **keywords)


def _pytorch(optimizer, h, rate, **keywords):
    match optimizer:
        case "SparseAdam":
            return _adam_b(jx.adam, rate, *h["betas"], h["eps"], **keywords)
        case "Adam" | "AdamW":
            adam = jx.adam if optimizer == "Adam" else jx.adamw
            return adam(rate, *h["betas"], h["eps"], weight_decay=h["weight_decay"], **keywords)
        case "Adadelta":
            return jx.adadelta(rate, h["rho"], h["eps"], h["weight_decay"], **keywords)
        case "Adagrad":
            decaying = lambda count: rate / (1 + count * h["lr_decay"])
            return jx.adagrad(decaying, h["initial_accumulator_value"], h["eps"] ** 2, **keywords)
        case "SGD":
            return jx.sgd(rate, h["momentum"] or None, h["nesterov"], lazy=False, **keywords)


def optimizer_for(case, implementation=None):
    h, steps = case.recording["hyperparameters"], case.recording["steps"]
    # Caffe2 gives its rates the sign of the step.
    rate = abs(next(h[name] for name in ("learning_rate", "lr", "alpha") if name in h))
    if "learning_rate" in steps[0]:
        rates = np.abs(np.float32([step["learning_rate"] for step in steps]))
        rate = lambda count: jnp.asarray(rates)[count]
    build = {"mxnet": _mxnet, "paddle": _paddle, "caffe2": _caffe2, "pytorch": _pytorch}
    return build[case.framework](
        case.recording["optimizer"], h, rate, implementation=implementation, catch_up=False
    )


def _gradients(case):
    """The ids, padded to one length, and the values of all steps."""
    steps, shape = case.recording["steps"], case.recording["initial"]["shape"]
    if not case.sparse:
        return None, np.float32([step["grad"] for step in steps]).reshape(-1, *shape)
    ids = np.full((len(steps), max(len(step["ids"]) for step in steps)), -1, np.int32)
    values = np.zeros((*ids.shape, *shape[1:]), np.float32)
    for i, step in enumerate(steps):
        ids[i, : len(step["ids"])] = step["ids"]
        values[i, : len(step["ids"])] = np.reshape(step["grad"], (-1, *shape[1:]))
    return ids, values


def trajectory(case, implementation, mode):
    """Our parameter and state after each step of `case`. Call it under `jit`."""
    tx, initial = optimizer_for(case, implementation), case.recording["initial"]
    param = np.float32(initial["values"]).reshape(initial["shape"])
    state = tx.init(param)
    if case.framework == "paddle" and case.sparse and "state" not in initial:
        state = state._replace(count=state.count + 1)  # Its sparse Adam is one step ahead.

    def advance(carry, gradient):
        (param, state), (ids, values) = carry, gradient
        grad = values if ids is None else jx.RowSparse(ids, values, len(param))
        if mode == "step":
            carry = jx.step(tx, grad, state, param)
        else:
            updates, state = tx.update(grad, state, param)
            carry = optax.apply_updates(param, updates), state
        return carry, carry

    return jax.lax.scan(advance, (param, state), _gradients(case))[1]


def compare(case, params, states):
    """Raises `AssertionError` unless a `trajectory` is the recorded one."""
    expected = case.recording["expected"]
    flat = lambda x: np.asarray(x).reshape(len(expected), -1)
    recorded = np.array([step["param"] for step in expected])
    assert_allclose(flat(params), recorded, 0, 1e-5, err_msg=case.name)
    if "ftrl" in case.name:
        assert_array_equal(flat(params) == 0, recorded == 0, err_msg=case.name)
    if type(states) is tuple:  # A chain.
        (states,) = (member for member in states if hasattr(member, "noise_key"))
    for theirs in expected[0]["state"]:
        (ours,) = (name for name in states._fields if theirs in _FIELDS.get(name, ()))
        recorded = [step["state"][theirs] for step in expected]
        found = flat(getattr(states, ours))
        assert_allclose(found, recorded, 2e-5, 1e-5, err_msg=f"{case.name}: {ours}")


def check_case(case, implementation, mode):
    """Checks `case` through `tx.update` (`mode` is "update") or through `jx.step` ("step")."""
    if mode not in ("update", "step"):
        raise ValueError(f'mode is {mode!r}. Pass "update" or "step".')
    compare(case, *jax.jit(lambda: trajectory(case, implementation, mode))())
