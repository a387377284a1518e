"""Trains embeddings of WordNet's 117,659 concepts to predict the links between them."""

import argparse
import time
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
from tqdm import tqdm

import jaxopt_ext as jx
from examples.wordnet import data, model

RATE, BATCH = 0.03, 512
OURS, DENSE = "jx.adam", "optax.adam"


class Run(NamedTuple):
    params: model.Params
    curve: list[tuple[float, float]]  # Seconds of training, and the held-out MRR by then.


def schedule(steps: int) -> optax.Schedule:
    return optax.linear_schedule(RATE, 0, steps)


def sparse_training(steps: int, implementation: str | None = None) -> tuple[Any, Any]:
    """Our optimizer, and its compiled step."""
    tx = jx.adam(schedule(steps), implementation=implementation)
    return tx, jx.jit(model.training_step(tx), donate_argnums=(0, 1))


def train(name: str, graph: data.Graph, batches: Any, evaluations: int = 0) -> Run:
    steps = len(batches[0])
    if name == OURS:
        tx, step = sparse_training(steps)
    else:
        tx = optax.adam(schedule(steps))
        step = jax.jit(model.training_step(tx), donate_argnums=(0, 1))

    params = model.init(graph, seed=0)
    state, times, curve = tx.init(params), [], [(0.0, 0.0)]
    evaluate_at = {steps * (i + 1) // evaluations for i in range(evaluations)}
    if name == OURS:
        print(jx.explain(step)(params, state, next(zip(*batches, strict=True))))
    progress = tqdm(zip(*batches, strict=True), desc=name, total=steps, mininterval=1)
    for done, batch in enumerate(progress, 1):
        start = time.perf_counter()
        params, state, loss = jax.block_until_ready(step(params, state, batch))
        times.append(time.perf_counter() - start)
        if done % 100 == 0:
            progress.set_postfix(loss=f"{loss:.3f}", refresh=False)
        if done in evaluate_at:
            curve.append((sum(times), np.mean(1 / model.ranks(params, graph, graph.test))))
    return Run(params, curve)


def plot(runs: dict[str, Run], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 3.2), layout="constrained")
    axes = figure.subplots()
    for name, run in runs.items():
        seconds, quality = run.curve[-1]
        label = f"{name}: {quality:.3f} in {seconds:.0f} s"
        axes.plot(*zip(*run.curve, strict=True), marker=".", label=label)
    axes.set(xlabel="seconds of training, compilation included", ylabel="held-out MRR")
    axes.set(title="WordNet link prediction: the same steps at the same rate", xlim=0, ylim=0)
    axes.legend(frameon=False, loc="lower right")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=float, default=10)
    parser.add_argument(
        "--compare",
        type=Path,
        nargs="?",
        const="wordnet.png",
        metavar="PICTURE",
        help="train optax.adam to the end too, and plot quality against time",
    )
    args = parser.parse_args()
    graph = data.load()
    batches = data.batches(graph, BATCH, args.epochs, seed=0)
    if not len(batches[0]):
        parser.error("--epochs is too small for one step")
    print(f"{len(graph.names):,} concepts, {len(graph.train) // 2:,} training links")

    evaluations = 8 if args.compare else 0
    ours = train(OURS, graph, batches, evaluations)
    ranks = model.ranks(ours.params, graph, graph.test)
    print(f"Held-out links: MRR {np.mean(1 / ranks):.3f}, in the top 10 {np.mean(ranks <= 10):.1%}")
    for name in ("dog.n", "violin.n", "Paris.n", "happy.a"):
        print(f"  near {name}: {', '.join(model.neighbours(ours.params, graph, name))}")

    if args.compare:
        dense = train(DENSE, graph, batches, evaluations)
        plot({OURS: ours, DENSE: dense}, args.compare)
        print(f"Wrote {args.compare}")


if __name__ == "__main__":
    main()
