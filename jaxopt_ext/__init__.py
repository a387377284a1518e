"""Optax optimizers whose cost is the rows that were used, not the table."""

from jaxopt_ext._aggregate.collective import aggregate, all_mean
from jaxopt_ext._aggregate.host import HostAggregator
from jaxopt_ext._averaged import averaged
from jaxopt_ext._chain import chain
from jaxopt_ext._engine.optimizer import step
from jaxopt_ext._lazy import lazy
from jaxopt_ext._multi_steps import multi_steps
from jaxopt_ext._on_host import on_host
from jaxopt_ext._optimizers.adadelta import adadelta
from jaxopt_ext._optimizers.adagrad import adagrad, rowwise_adagrad
from jaxopt_ext._optimizers.adam import adam, adamw, rowwise_adam
from jaxopt_ext._optimizers.ftrl import ftrl, group_ftrl
from jaxopt_ext._optimizers.sgd import sgd
from jaxopt_ext._per_row import per_row
from jaxopt_ext._row_sparse import RowSparse
from jaxopt_ext._sparsify.api import grad, sparsify, value_and_grad
from jaxopt_ext._sparsify.deferred.jit import jit
from jaxopt_ext._sparsify.explain import explain
from jaxopt_ext._upkeep.checkpoints import restore, save
from jaxopt_ext._upkeep.migrate import migrate
from jaxopt_ext._upkeep.rows import renew_rows, reset_rows, resize
from jaxopt_ext._upkeep.settle import settle
from jaxopt_ext._vocabulary.keys import split_keys
from jaxopt_ext._vocabulary.vocabulary import vocabulary

__version__ = "0.5.0"

__all__ = [
    "HostAggregator",
    "RowSparse",
    "adadelta",
    "adagrad",
    "adam",
    "adamw",
    "aggregate",
    "all_mean",
    "averaged",
    "chain",
    "explain",
    "ftrl",
    "grad",
    "group_ftrl",
    "jit",
    "lazy",
    "migrate",
    "multi_steps",
    "on_host",
    "per_row",
    "renew_rows",
    "reset_rows",
    "resize",
    "restore",
    "rowwise_adagrad",
    "rowwise_adam",
    "save",
    "settle",
    "sgd",
    "sparsify",
    "split_keys",
    "step",
    "value_and_grad",
    "vocabulary",
]
