"""NumPyro: a latent for each of many measurements, fitted on subsamples."""

import jax
import numpy as np
import numpyro
from numpyro.distributions import Normal
from numpyro.infer import SVI, Trace_ELBO
from numpyro.infer.autoguide import AutoNormal

import jaxopt_ext as jx

POINTS, BATCH, NOISE = 100_000, 2_000, 0.5


def subsample(measured: jax.Array, ids: jax.Array) -> numpyro.plate:
    # NumPyro's own draw of a subsample shuffles an array of all the points.
    with numpyro.handlers.substitute(data={"points": ids}):
        return numpyro.plate("points", len(measured), subsample_size=len(ids))


def model(measured: jax.Array, ids: jax.Array) -> None:
    with subsample(measured, ids):
        truth = numpyro.sample("truth", Normal(0, 1))
        numpyro.sample("measured", Normal(truth, NOISE), obs=measured[ids])


def main(steps: int = 5_000) -> float:
    """Returns how far the fitted means are from those of the exact posterior."""
    rng = np.random.default_rng(0)
    measured = jax.device_put(rng.normal(0, np.hypot(1, NOISE), POINTS).astype(np.float32))
    batches = jax.device_put(list(rng.integers(0, POINTS, (steps, BATCH), np.int32)))

    # The guide holds a mean and a scale for each point. They are the tables.
    guide = AutoNormal(model, create_plates=subsample)
    svi = SVI(model, guide, jx.adagrad(0.5), Trace_ELBO())
    update = jx.jit(svi.stable_update, donate_argnums=0)

    state = svi.init(jax.random.key(0), measured, batches[0])
    print(jx.explain(update)(state, measured, batches[0]))
    for ids in batches:
        state, _ = update(state, measured, ids)
    exact = measured / (1 + NOISE**2)
    return float(np.std(svi.get_params(state)["truth_auto_loc"] - exact))


if __name__ == "__main__":
    print(f"The fitted means are within {main():.3f} of the exact ones, in root mean square.")
