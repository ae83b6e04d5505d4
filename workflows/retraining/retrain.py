"""Train a candidate on one cell's archive, put it through the gate, and promote it if it passes."""

import time
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import polars as pl
from filelock import FileLock, Timeout

from ...cell.errors import CellError
from ...cell.progress import Progress, quiet
from ...cell.times import When, local_time, time_range_ns
from ...models.catalog import load_predictor
from ...models.predictor import Predictor
from ...storage.home import Home
from ...storage.layout import DAY_NS, newest_ns
from ...storage.modelstore import add_trial, load_model
from ...storage.spans import Span
from ...storage.sql import query_rows
from ..curation.curator import catch_up
from ..curation.reaches import AT_SLOT_M
from ..curation.stretches import STRETCH_NS
from ..promotion import Promoter
from ..training import train
from .archived import listed_slots
from .examples import plain_table
from .gate import COMPARED, try_candidate
from .levelling import Q_TABLE, one_half_changed, replay_version
from .selection import NEEDS, describe, split

DEFAULT_DAYS = 7


class AlreadyRunning(CellError):
    """Another process is retraining the same model for the same cell."""


@dataclass(frozen=True)
class Request:
    target: str
    """A model, or `levelling` for the balance model's Q-table."""
    cell: str
    since: When = None
    until: When = None
    candidate: str | None = None
    """A stored version to try, in place of training one."""
    seed: int = 0
    effort: float = 1.0
    promote: bool = True
    from_scratch: bool = False
    """Start from random weights, and not from the serving version's."""

    @property
    def model(self) -> str:
        return "balance" if self.target == "levelling" else self.target


def retrain(
    home: Home, request: Request, broker: str | None = None, progress: Progress = quiet
) -> dict[str, Any]:
    promoter = Promoter.of(home, request.cell, broker)
    try:
        lock = FileLock(
            home.models / ".locks" / f"retrain-{request.model}-{request.cell}", timeout=0
        ).acquire()
    except Timeout:
        raise AlreadyRunning(f"Another retrain of {request.model} for {request.cell} is running.") from None
    with lock:
        if request.promote:
            promoter.find_broker()  # better to fail now than after training
        catch_up(home.archive, [request.cell], progress)
        return _retrain(home, request, promoter, progress)


def _retrain(home: Home, request: Request, promoter: Promoter, progress: Progress) -> dict[str, Any]:
    model, target, version = request.model, request.target, request.candidate
    was_serving = promoter.promotions.stack(model)[-1]
    serving = load_predictor(home, model, was_serving) if was_serving else None
    if target == "levelling" and serving is None:
        raise CellError(f"Replay starts from the balance version that serves, and {request.cell} has none.")
    promoter.require_fit(model, version)
    span, why_since = _choose_span(request, promoter.span, was_serving)
    compared = [load_model(home, model, name).manifest for name in (was_serving, version) if name]
    learned = [selection for manifest in compared for selection in manifest.selections]
    training, unseen = split(target, span, request.seed, learned, to_train=version is None)

    if version is None:
        version = _train_candidate(home, request, span, training, serving, progress)
    elif model == "balance" and was_serving:
        version = one_half_changed(home, target, version, was_serving)

    progress("Trying the candidate", 0)
    manifest, candidate = load_model(home, model, version).manifest, load_predictor(home, model, version)
    trial = try_candidate(target, span, unseen, candidate, manifest.onnx_error, serving)
    progress("Trying the candidate", 1)
    change = None
    with promoter.promotions.lock:
        if (now_serving := promoter.promotions.stack(model)[-1]) != was_serving:
            trial.passed = False
            trial.reasons.append(
                f"{request.cell} changed over to version {now_serving} meanwhile. Retrain again."
            )
        add_trial(home, model, version, trial)
        if trial.passed and request.promote:
            promoter.require_fit(model, version)
            change = promoter.change("promote", model, version, by="retrain")
    return {
        "outcome": "promoted" if change else "passed" if trial.passed else "turned_down",
        "model": model,
        "cell": request.cell,
        "version": version,
        "serving": was_serving,
        "since": f"{local_time(span.start_ns)} ({why_since})",
        "trained_on": manifest.data,
        "started_from": manifest.started_from,
        "tried_on": trial.data,
        "scores": {name: value for name, value in trial.scores.items() if name != "pieces"},
        "reasons": trial.reasons,
        "took_ms": change["took_ms"] if change else None,
        "notes": _notes(candidate, span) if model == "reach" else [],
    } | (
        {"replay": _replay_report(candidate)}
        if target == "levelling" and "replay" in candidate.settings
        else {}
    )


def _train_candidate(
    home: Home,
    request: Request,
    span: Span,
    pieces: pl.DataFrame,
    serving: Predictor | None,
    progress: Progress,
) -> str:
    model, target = request.model, request.target
    selection, table = describe(span, pieces), plain_table(target, span, pieces)
    data = f"{len(pieces)} {NEEDS[target].short} of {span.cell}, from {local_time(selection.start_ns)}"
    if serving and target == "levelling":
        return replay_version(home, serving.version, table, data, selection, request.seed)
    kept, start = {}, None
    if model == "reach":  # it always starts afresh, since its weights hold where the slots were
        kept = {"listed_slots": listed_slots(home, [selection])}
    elif serving and serving.variant == "default":
        kept = {name: serving.settings[name] for name in Q_TABLE if name in serving.settings}
        start = None if request.from_scratch else load_model(home, model, serving.version)
    return train(
        home,
        model,
        table,
        data,
        seed=request.seed,
        effort=request.effort,
        selections=[selection],
        settings=kept,
        start=start,
        is_candidate=True,
        progress=progress,
    )


def _choose_span(request: Request, whole: Span, serving: str | None) -> tuple[Span, str]:
    """By default a week, but nothing from before the cell changed: those episodes teach what is no longer so."""
    since_ns, until_ns = time_range_ns(request.since, request.until)
    span = whole.between(since_ns, min(until_ns, time.time_ns()))
    if request.since is not None:
        return span, "as asked"
    last_ns = min(newest_ns(span.archive, "stretches", span.cell, span.end_ns) or span.end_ns, span.end_ns)
    starts = {max(last_ns - DEFAULT_DAYS * DAY_NS, 0): f"the last {DEFAULT_DAYS} days of data"}
    query = """SELECT min(worse_since_ns) AS since_ns FROM alerts
        WHERE open AND origin = $origin AND list_contains($measures, measure) AND version = $version"""
    parameters = {"origin": span.origin, "measures": list(COMPARED[request.target]), "version": serving or ""}
    if alert_ns := query_rows(span.archive, query, parameters, span.cell, 0, span.end_ns)[0]["since_ns"]:
        starts[alert_ns + STRETCH_NS] = (
            "when the alert's fall began"  # that stretch may hold both old and new
        )
    settings = span.between(min(starts), span.end_ns).settings() if request.model == "reach" else []
    for (_, before), (time_ns, after) in pairwise(settings):
        if before.slots != after.slots:
            starts[time_ns] = "when the cell file's slots last changed"
    return span.between(max(starts), span.end_ns), starts[max(starts)]


def _notes(candidate: Predictor, span: Span) -> list[str]:
    """The robot is sent to slots by the cell file, which no model can put right."""
    cell, learned = span.cell_file(), candidate.settings["slots"]
    return [
        f"Hands stop {apart_m:.2f} m from where the cell file has slot {name}. If it has moved, set it to "
        f"{np.round(learned[name], 2).tolist()}."
        for name, at_m in (cell.slots if cell else {}).items()
        if name in learned and (apart_m := np.linalg.norm(np.subtract(learned[name], at_m))) > AT_SLOT_M
    ]


def _replay_report(candidate: Predictor) -> dict[str, Any]:
    replay = candidate.settings["replay"]
    tried = np.array(replay["tried"])
    counts = {
        "pairs": tried.size,
        "pairs_seen": int((tried > 0).sum()),
        "states_seen": int(tried.any(axis=1).sum()),
    }
    return counts | {name: value for name, value in replay.items() if name not in ("curve", "tried")}
