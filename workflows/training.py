"""Training and evaluating any of the four models."""

import importlib
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from ..cell.cellfile import Cell
from ..cell.errors import CellError
from ..cell.progress import Progress, quiet
from ..models.catalog import load_predictor
from ..models.predictor import Predictor
from ..storage.home import Home
from ..storage.modelstore import Manifest, Selection, StoredModel, inherited, save_model
from ..storage.tables import read_images, read_table

UNITS = {
    "reach": "share of wrong slots",
    "motion": "mm, 500 ms ahead",
    "dynamics": "degrees, 100 ms ahead",
    "balance": "share of wrong tilt classes",
}


def read_examples(model: str, path: Path) -> pl.DataFrame:
    return read_images(path) if model == "balance" else read_table(path)


def train(
    home: Home,
    model: str,
    table: pl.DataFrame,
    data: str,
    *,
    variant: str = "default",
    design: str | None = None,
    seed: int = 0,
    effort: float = 1.0,
    selections: Sequence[Selection] = (),
    settings: Mapping[str, Any] | None = None,
    start: StoredModel | None = None,
    starter: bool = False,
    is_candidate: bool = False,
    progress: Progress = quiet,
) -> str:
    """Train on a plain table, which `data` describes, and return the new version's name.

    `settings` are stored over those that training finds. With `start`, it goes on from that version's weights.
    """
    step = f"Training {model}"
    progress(step, 0)
    import safetensors.torch
    import torch  # slow to import, and evaluating does without it

    from ..models.fitting import Run, export, onnx_error

    torch.manual_seed(seed)
    earlier = safetensors.torch.load(start.weights) if start else None
    run = Run(seed, effort, report=lambda done: progress(step, 0.95 * done), start=earlier)
    if variant == "paper":
        paper = _part(model, "paper_training")
        design = design or next(iter(paper.DESIGNS))
        if design not in paper.DESIGNS:
            raise CellError(
                f"The {model} paper has no design {design!r}. Choose from: {', '.join(paper.DESIGNS)}."
            )
        trained = paper.train(table, run, design)
    elif design:
        raise CellError("Only the paper variants have designs. Add --variant paper.")
    else:
        trained = _part(model, "training").train(table, run)
    network, weights = export(trained)
    manifest = Manifest(
        model=model,
        variant=variant,
        design=design,
        trained_ns=time.time_ns(),
        data=data,
        selections=[*(inherited(start.manifest) if start else ()), *selections],
        started_from=start.version if start else None,
        seed=seed,
        effort=effort,
        settings={**trained.settings, **(settings or {})},
        curve=trained.curve,
        onnx_error=onnx_error(trained, network),
        is_candidate=is_candidate,
    )
    version = save_model(home, manifest, network, weights, starter=starter)
    progress(step, 1)
    return version


def evaluate(
    home: Home, model: str, table: pl.DataFrame, version: str | None = None
) -> tuple[dict[str, Any], pl.DataFrame]:
    """The scores of a version, by default the last trained, and its predictions under the input's names."""
    predictor = load_predictor(home, model, version)
    scores, predictions = scores_of(predictor, table)
    named = {"model": model, "version": predictor.version, "variant": predictor.variant, "unit": UNITS[model]}
    return named | scores, predictions


def scores_of(
    predictor: Predictor, table: pl.DataFrame, cell: Cell | None = None
) -> tuple[dict[str, Any], pl.DataFrame]:
    """Only the reach model's answers depend on the cell, whose slots it chooses from."""
    where = {"cell": cell} if predictor.name == "reach" else {}
    scores, predictions = _part(predictor.name, "scoring").score(predictor, table, **where)
    return {
        key: value.item() if isinstance(value, np.generic) else value for key, value in scores.items()
    }, predictions


def _part(model: str, module: str) -> Any:
    return importlib.import_module(f"..models.{model}.{module}", __package__)
