"""How each stored version was learned, and how candidates fared at the gate."""

import itertools
from functools import cache
from typing import Any

import numpy as np
import polars as pl

from ...cell.errors import CellError
from ...cell.times import local_time
from ...models.balance.qlearning import Policy, learn_five_moves, sweep_row
from ...models.measures import MEASURES
from ...storage.home import Home
from ...storage.inventory import promotion_history
from ...storage.modelstore import Manifest, Trial, trials, versions

SWEEP_RUNS = 4
_NEWEST = 50


def training_curve(manifest: Manifest) -> pl.DataFrame:
    """The mean, where each joint has a network of its own."""
    rows = pl.DataFrame(manifest.curve).cast(pl.Float64).group_by("step", maintain_order=True).mean()
    rows = rows.unpivot(["training", "validation"], index="step", variable_name="series")
    return rows.with_columns(pl.col("series").str.to_titlecase()).filter(pl.col("value").is_finite())


def q_curves(manifest: Manifest) -> dict[str, list[dict[str, Any]]]:
    """By what a step is: an episode on the simulated table, or a sweep over the cell's own moves."""
    found = {
        "episode": manifest.settings.get("exploration"),
        "sweep": manifest.settings.get("replay", {}).get("curve"),
    }
    return {step: curve for step, curve in found.items() if curve}


def sum_of_q(curve: list[dict[str, Any]]) -> pl.DataFrame:
    return pl.DataFrame(
        [{"step": float(row["step"]), "series": "Sum of Q", "value": row["q_sum"]} for row in curve]
    )


def policy_by_step(manifest: Manifest, curve: list[dict[str, Any]]) -> tuple[pl.DataFrame, list[str]]:
    """The best turn for each span of tilt, from `start` to `end` of each stretch in which it stayed the same."""
    policy, known = Policy(**manifest.settings["policy"]), [row for row in curve if "best" in row]
    names, rows = [policy.state_name(state) for state in range(len(policy.q))], []
    for state, name in enumerate(names):
        changes = [next(run) for _, run in itertools.groupby(known, lambda row, at=state: row["best"][at])]
        edges = [0, *(row["step"] for row in changes[1:]), curve[-1]["step"]]
        for row, (start, end) in zip(changes, itertools.pairwise(edges), strict=True):
            rows.append((name, float(start), float(end), float(policy.turns_deg[row["best"][state]])))
    return pl.DataFrame(rows, ["tilt", "start", "end", "turn"], orient="row"), names[::-1]


@cache
def alpha_gamma_sweep() -> pl.DataFrame:
    """The paper's 9 × 9 sweep on its five-tilt table, with few runs, all at once."""
    pairs = list(itertools.product((np.arange(1, 10) / 10).tolist(), repeat=2))
    q, sums = learn_five_moves(len(pairs) * SWEEP_RUNS, 0, *np.repeat(pairs, SWEEP_RUNS, axis=0).T)
    each = zip(pairs, np.split(q, len(pairs)), np.split(sums, len(pairs)), strict=True)
    return pl.DataFrame([sweep_row(*pair, *runs) for pair, *runs in each]).cast(pl.Float64)


def gate_trials(home: Home, model: str) -> list[tuple[str, Trial]]:
    """Newest first. Those of a version whose files are damaged are left out."""
    found = []
    for version in versions(home, model)[-_NEWEST:]:
        try:
            found += [(version, trial) for trial in trials(home, model, version) if trial.passed is not None]
        except CellError:
            continue
    return sorted(found, key=lambda pair: -pair[1].time_ns)[:_NEWEST]


def candidates_table(tried: list[tuple[str, Trial]]) -> list[dict[str, str]]:
    return [
        {
            "Time": local_time(trial.time_ns),
            "Cell": trial.cell or "",
            "Version": version,
            "Against": trial.against or "no model",
            "Measure": MEASURES[name].title,
            **{
                title: MEASURES[name].show((trial.scores[key] or {}).get(name))
                for title, key in (("Candidate", "candidate"), ("Serving", "serving"), ("Naive", "naive"))
            },
            "Verdict": "Passed" if trial.passed else f"Turned down. {' '.join(trial.reasons)}",
        }
        for version, trial in tried
        for name in trial.scores["candidate"]
        if name in MEASURES
    ]


def against_serving(tried: list[tuple[str, Trial]], most: int = 8) -> pl.DataFrame:
    """Each of the last candidates' errors, as a percentage of the serving version's."""
    rows = [
        (f"{version} against {trial.against} in {trial.cell}", MEASURES[name].title, 100 * ours / theirs)
        for version, trial in tried[:most]
        for name, ours in trial.scores["candidate"].items()
        if name in MEASURES and ours is not None and (theirs := (trial.scores["serving"] or {}).get(name))
    ]
    frame = pl.DataFrame(rows, {"figure": pl.String, "series": pl.String, "value": pl.Float64}, orient="row")
    return frame.unique(["figure", "series"], keep="first", maintain_order=True)


def promotions_table(home: Home, model: str) -> list[dict[str, str]]:
    return [
        {
            "Time": row["time"],
            "Cell": row["cell"],
            "Change": row["action"],
            "To version": row["version"] or "none",
            "By": row["by"],
        }
        for row in reversed(promotion_history(home, None))
        if row["model"] == model
    ]
