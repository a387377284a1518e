"""Times this package and its peers side by side, and prints a Markdown table."""

import argparse
import importlib
import platform

import jax

SUITES = (
    *("whole_runs", "catch_up", "jit", "distance", "rules", "rows", "scaling", "dense", "models"),
    *("bags", "floor", "rewrite", "training_loops", "dense_causes", "upkeep", "vocabularies"),
    *("shapes", "keras", "workers", "host", "disk"),
)

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("suites", nargs="*", metavar="suite", help=f"any of {', '.join(SUITES)}")
suites = parser.parse_args().suites or SUITES
if unknown := set(suites) - set(SUITES):
    parser.error(f"no such suite: {', '.join(unknown)}")

print(f"jax {jax.__version__}, {jax.devices()[0].device_kind}, {platform.machine()}\n")
print("| work | ratio | target | measured |\n|---|---|---|---|", flush=True)
for suite in suites:
    importlib.import_module(f"benchmarks.{suite}").main()
