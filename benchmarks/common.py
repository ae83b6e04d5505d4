"""What the model benchmarks share."""

import json
import math
import statistics
import time
from pathlib import Path
from typing import Any

import polars as pl

from cobotstream.storage.home import Home
from cobotstream.storage.modelstore import versions
from cobotstream.workflows.training import train


def trained(
    folder: Path, model: str, table: pl.DataFrame, seed: int, **options: Any
) -> tuple[Home, dict[str, float]]:
    """A home for this seed that holds the model, and how long that took to train if it was not there yet."""
    home, started = Home(folder / str(seed)), time.perf_counter()
    if versions(home, model):
        return home, {}
    train(home, model, table, "a benchmark", seed=seed, **options)
    return home, {"training_s": time.perf_counter() - started}


def show(title: str, by_seed: list[dict[str, Any]]) -> None:
    """Each figure's mean and standard deviation over the seeds, then its values."""
    print(f"\n{title}")
    for name in by_seed[0]:
        values = [figures.get(name) for figures in by_seed]
        if all(isinstance(value, int | float) for value in values):
            spread = statistics.stdev(values) if len(values) > 1 and math.isfinite(sum(values)) else 0
            each = json.dumps([float(f"{value:.4g}") for value in values])
            print(f"  {name:30} {statistics.fmean(values):.4g} ± {spread:.2g}  {each}", flush=True)
