import importlib
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from flax import serialization

from examples import language_model, poincare, prune_features, stream
from examples.wordnet import data

ROOT = Path(__file__).parent.parent


def run(*command):
    optimized = os.environ | {"XLA_FLAGS": ""}  # These run for longer than they compile.
    done = subprocess.run(
        command, cwd=ROOT, env=optimized, capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.sweep(3)
@pytest.mark.parametrize("name", ["linen", "nnx", "equinox"])
def test_a_framework_example_learns_and_is_sparse_and_donated(name, capsys):
    assert importlib.import_module(f"examples.{name}").main() < 0.1  # A guess scores 0.69.
    report = capsys.readouterr().out
    assert re.search(r": sparse\nImplementations:\n.*: native ", report)
    assert "Table-sized operations: none\nDonation: complete" in report


@pytest.mark.slow
def test_the_keras_example_learns():
    assert importlib.import_module("examples.keras").main() < 0.1


@pytest.mark.slow
def test_the_numpyro_example_finds_the_exact_posterior_sparsely(capsys):
    assert importlib.import_module("examples.numpyro").main() < 0.15  # The prior's is 0.89.
    report = capsys.readouterr().out
    assert len(re.findall(r"truth_auto_\w+'\] \[100000\]: sparse", report)) == 2
    assert "Table-sized operations: none\nDonation: complete" in report


@pytest.mark.slow
def test_the_movielens_example_beats_popularity_as_dense_adam_does():
    output = run(sys.executable, "-m", "examples.movielens", "--steps", "400")
    popularity, ours, dense = map(float, re.findall(r"recall at 20 of (\S+)%", output))
    assert ours > 1.5 * popularity and ours == pytest.approx(dense, abs=2)


@pytest.mark.slow
def test_pruning_keeps_better_pixels_than_chance(tmp_path):
    results = prune_features.sweep((0, 9))
    (everything, _, _), (kept, accuracy, by_chance) = results
    assert everything == 64 and kept < 32 and accuracy > max(0.85, by_chance)
    prune_features.plot(results, tmp_path / "pruning.png")
    assert (tmp_path / "pruning.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_poincare_embeddings_learn_the_mammals_in_a_native_kernel(tmp_path, capsys):
    mammals = poincare.load("mammal")
    untrained, _ = poincare.train(mammals, width=2, steps=1, rate=0.0, sparse=False)
    points, _ = poincare.train(mammals, width=2, steps=600, rate=0.2)
    rank_before, precision_before = poincare.quality(mammals, untrained, sample=200)
    rank, precision = poincare.quality(mammals, points, sample=200)
    assert rank < rank_before / 10 and precision > 0.3 > 10 * precision_before
    assert np.linalg.norm(points, axis=1).max() < 1
    report = capsys.readouterr().out
    assert "points: native" in report
    assert "Table-sized operations: none\nDonation: complete" in report
    poincare.plot(mammals, points, tmp_path / "poincare.png")
    assert (tmp_path / "poincare.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_a_vocabulary_learns_a_stream_as_a_row_for_every_id_does_and_beats_hashing(tmp_path):
    ratings = stream.load(seed=0)
    best, hashed = stream.with_a_row_for_every_id(ratings), stream.with_hashing(ratings, 2048)
    small, large = (stream.with_a_vocabulary(ratings, n) for n in (2048, 8192))
    assert abs(large.auc - best.auc) < 0.002 and small.auc > hashed.auc + 0.025
    assert hashed.kilobytes == pytest.approx(small.kilobytes, rel=0.01)
    stream.plot({"a vocabulary": [small, large]}, best, tmp_path / "stream.png")
    assert (tmp_path / "stream.png").read_bytes().startswith(b"\x89PNG")


def test_no_held_out_pair_of_concepts_is_linked_in_training():
    graph = data.load()
    pairs = lambda links: set(map(tuple, links[:, ::2].tolist()))
    assert (len(graph.names), graph.num_relations) == (117_659, 36)
    assert not pairs(graph.train) & pairs(np.concatenate([graph.validation, graph.test]))
    assert not pairs(graph.validation) & pairs(graph.test)


@pytest.mark.slow
def test_the_wordnet_example_reports_quality_and_neighbours():
    output = run(sys.executable, "-m", "examples.wordnet", "--epochs", "0.3")
    assert float(re.search(r"MRR (\S+),", output)[1]) > 0.001  # A guess scores 0.0001.
    assert "params['concepts']: native" in output
    assert "near dog.n" in output


@pytest.mark.slow
def test_both_data_parallel_routes_train_alike():
    module = "-m", "examples.wordnet.parallel"
    mpiexec = Path(sys.executable).with_name("mpiexec"), "-n", "2", sys.executable, "-m", "mpi4py"
    outputs = [
        run(sys.executable, *module, "devices", "--epochs", "0.03"),
        run(*mpiexec, *module, "mpi", "--epochs", "0.03"),
    ]
    assert outputs[1].startswith("2 workers")
    devices, mpi = (float(re.search(r"loss (\S+),", output)[1]) for output in outputs)
    assert devices == pytest.approx(mpi, abs=1e-3)


@pytest.mark.slow
def test_the_language_model_learns_and_saves_a_whole_run(tmp_path):
    sizes, path = language_model.Sizes(20_000, 5000, 8, layers=2, width=32), tmp_path / "saved"
    # Any warning about a table's cost is an error here. A guess scores 8 bits.
    assert language_model.train(sizes, 20, with_optax=False, checkpoint=path) < 6
    saved = serialization.msgpack_restore(path.read_bytes())
    assert saved["0"]["params"]["layers"]["own"]["embedding"].shape == (2, 5000, 8)
