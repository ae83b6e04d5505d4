"""The dynamics network's losses and thresholds. It learns only from rows free of contact."""

from dataclasses import replace
from typing import Any

import numpy as np
import polars as pl
import torch
from torch import Tensor

from ...storage.tables import stream_values
from ..examples import held_out, slide, sparse
from ..fitting import Curve, Run, Trained, fit, in_parts, split
from ..windows import MAX_GAP_NS
from .features import THEN, WINDOW, features, is_full
from .networks import (
    LEAST_JOLT_NM,
    LEAST_LOAD_NM,
    MOVING_CAUTION,
    Angles,
    Efforts,
    Jolts,
    Network,
    with_instants,
)
from .scoring import LATE_NS, near_contact

RARE, RAREST = 0.999, 0.9999
STRAYS = 2
"""However short the recording, this many odd windows set no threshold."""
TOUCH_WINDOWS, STANDS_OUT = 60, 2.0
"""A peak this many times higher than the next few is a touch, with this many windows either side."""
JOLT_MARGIN, LOAD_MARGIN = 2.0, 3.0  # a false alarm stops the cell until someone resumes it


def window_settings(table: pl.DataFrame) -> dict[str, Any]:
    """A slow stream's samples are all answered, since skipping one would delay an alarm.

    A step much longer than any here starts the windows afresh: motion made up to bridge it would look like a contact.
    """
    steps_ns = np.diff(table["time_ns"].to_numpy())
    steps_ns = steps_ns[(steps_ns > 0) & (steps_ns <= MAX_GAP_NS)]
    usual_ns, long_ns = np.quantile(steps_ns, [0.5, 0.999]) if len(steps_ns) else (0, 0)
    return {
        "rate_hz": 250 if usual_ns > 4e6 else 100,
        "max_gap_ns": round(max(2.5 * usual_ns, 1.5 * long_ns, 6e6)),
    }


def free_states(table: pl.DataFrame, seed: int) -> tuple[list[Tensor], list[Tensor]]:
    """Windows free of contact, to train and to validate on."""
    window = sparse(replace(WINDOW, **window_settings(table)), table, 100, most=80_000)
    rows, windows = slide(window, table, stream_values(table, "joints"))
    usable = is_full(windows) & ~near_contact(table, before_ns=LATE_NS)[rows]
    return split([features(windows)[usable]], held_out(table, seed)[rows[usable]])


def train(table: pl.DataFrame, run: Run) -> Trained:
    (training,), (validation,) = free_states(table, run.seed)
    angles, curve = _fit_angles(training, validation, run.part(0, 0.6))
    efforts = _fit_efforts(training, validation, run.part(0.6, 0.95))
    known, unseen = _leftovers(efforts, training), _leftovers(efforts, validation)
    jolts = _fit_jolts(known, unseen, run.part(0.95, 1))

    network = Network(angles, efforts, jolts)
    with torch.no_grad():
        sizes = torch.cat([torch.div(*jolts(*examples)).abs() for examples in (known, unseen)])
        ignored = max(STRAYS, round((1 - RAREST) * len(sizes)))
        factor = JOLT_MARGIN * sizes.topk(ignored + 1, 0).values[-1]
        network.first_jolt_factor = factor if run.start is None else run.start["first_jolt_factor"]
        network.jolt_factor = factor.maximum(network.first_jolt_factor)
        load_nm = unseen[0][..., : efforts.joints].mean(1)
        network.load_nm = (LOAD_MARGIN * load_nm.abs().quantile(RARE, dim=0)).clamp(min=LEAST_LOAD_NM)
        usual_nm = network.jolt_factor * jolts(*unseen, MOVING_CAUTION)[1].median(0).values
    settings = {
        "joints": efforts.joints,
        "window": window_settings(table),
        "load_threshold_nm": network.load_nm.tolist(),
        "usual_jolt_threshold_nm": usual_nm.view(2, -1).amin(0).clamp(min=LEAST_JOLT_NM).tolist(),
    }
    return Trained(network, [training, torch.ones(len(training))], curve, settings)


def _leftovers(efforts: Efforts, state: Tensor) -> list[Tensor]:
    """What `Jolts` reads, less the few moments that stand far out: touches that nobody labelled would blunt it."""
    residual_nm = in_parts(efforts, state[:, :THEN])
    size = (residual_nm[:, 0].abs() / residual_nm[:, 0].abs().quantile(0.9, dim=0).clamp(min=1e-3)).amax(1)
    peaks, usable = [], torch.ones(len(state), dtype=torch.bool)
    for _ in range(4 + len(state) // 10_000):
        at = int(size.argmax())
        peaks.append((size[at].item(), around := slice(max(at - TOUCH_WINDOWS, 0), at + TOUCH_WINDOWS)))
        size[around] = 0
    for peak, around in peaks:
        usable[around] &= not peak > STANDS_OUT * peaks[-1][0] > 0
    return [with_instants(residual_nm, state)[usable], Jolts.unrest(state)[usable]]


def _fit_angles(training: Tensor, validation: Tensor, run: Run) -> tuple[Angles, Curve]:
    angles = Angles(training)
    run.resume(angles, "angles")

    def loss(state: Tensor) -> Tensor:
        return (torch.stack(angles.both(state)) - state[:, 0, 0]).abs().mean() / angles.output_scale.mean()

    def unseen_miss(trust: Tensor) -> float:
        angles.trust = trust
        return (in_parts(angles, validation) - validation[:, 0, 0]).abs().mean().item()

    curve = fit(angles, loss, [training], [validation], run, steps=12000, batch=128, learning_rate=4e-3)
    angles.trust = min(map(torch.tensor, (0.0, 0.2, 0.5, 0.8, 1.0)), key=unseen_miss)
    return angles, curve


def _fit_efforts(training: Tensor, validation: Tensor, run: Run) -> Efforts:
    efforts = Efforts(training)
    run.resume(efforts, "efforts")

    def loss(state: Tensor) -> Tensor:
        miss = efforts(state) / efforts.scale_nm
        return miss.abs().mean() + 3 * miss.square().mean()  # the worst misses set the thresholds

    # Any longer on a short recording, and it learns the noise, which makes the thresholds too tight.
    steps = min(len(training), 14000)
    fit(
        efforts, loss, [training[:, :3]], [validation[:, :3]], run, steps=steps, batch=256, learning_rate=6e-3
    )
    return efforts


def _fit_jolts(known: list[Tensor], unseen: list[Tensor], run: Run) -> Jolts:
    jolts = Jolts(*known)
    if run.start is not None:  # a shift shows fewer kinds of motion, and would leave the thresholds too tight
        run.resume(jolts, "jolts")
        return jolts

    def loss(residual_nm: Tensor, unrest: Tensor) -> Tensor:
        jolt_nm, usual_nm = jolts(residual_nm, unrest)
        return (0.5 * (jolt_nm / usual_nm).square() + usual_nm.log()).mean()

    in_full = replace(run, effort=1)  # a shorter fit would leave the thresholds wrong
    fit(jolts, loss, known, unseen, in_full, steps=1000, batch=512, learning_rate=0.1, weight_decay=0)
    return jolts
