"""A balance version with the serving one's network, and its Q-table replayed on the cell's own moves."""

import time
from dataclasses import asdict

import numpy as np
import polars as pl
from msgspec.structs import replace

from ...cell.errors import CellError
from ...models.balance.qlearning import Policy
from ...models.balance.replay import SETTLED, Moves, replay_moves
from ...models.predictor import Predictor
from ...storage.home import Home
from ...storage.modelstore import Selection, inherited, load_model, save_model
from .selection import TooLittleData

Q_TABLE = "policy", "exploration", "replay"
"""The settings of a balance version that are not its network's."""


def as_moves(rows: pl.DataFrame) -> Moves:
    moves = Moves(*rows["tilt_deg", "turn_deg", "next_tilt_deg", "reward"].to_numpy().T)
    try:
        moves.response()
    except CellError as error:
        raise TooLittleData(f"There is too little data. {error}") from error
    return moves


def replay_version(
    home: Home, serving: str, rows: pl.DataFrame, data: str, selection: Selection, seed: int
) -> str:
    stored, moves = load_model(home, "balance", serving), as_moves(rows)
    policy, curve, tried = replay_moves(Policy(**stored.manifest.settings["policy"]), moves)
    replay = {
        "moves": len(rows),
        "disturbed": int((~moves.undisturbed()).sum()),
        "response": moves.response(),
        "sweeps": len(curve),
        "converged": curve[-1]["largest_change"] < SETTLED,
        "tried": tried.tolist(),
        "never_seen": [
            {
                "state": policy.state_name(state),
                "turns_deg": [policy.turns_deg[at] for at in np.flatnonzero(row == 0)],
            }
            for state, row in enumerate(tried)
            if not row.all()
        ],
        "curve": curve,
    }
    manifest = replace(
        stored.manifest,
        trained_ns=time.time_ns(),
        data=f"the network of version {serving}, and {data}",
        selections=[*inherited(stored.manifest), selection],
        started_from=serving,
        seed=seed,
        settings=stored.manifest.settings | {"policy": asdict(policy), "replay": replay},
        is_candidate=True,
    )
    return save_model(home, manifest, stored.network, stored.weights)


def one_half_changed(home: Home, target: str, version: str, serving: str) -> str:
    """A balance version is a network and a Q-table, and the gate tries one of them. The other stays as it serves."""
    new, old = (load_model(home, "balance", name) for name in (version, serving))
    if target == "levelling" and new.network != old.network:
        raise CellError(
            f"Version {version} has another tilt network than {serving}. Try it with `retrain balance --candidate`."
        )
    ours, theirs = new.manifest.settings, old.manifest.settings
    is_alike = new.manifest.variant == old.manifest.variant == "default"
    if target == "levelling" or not is_alike or ours["policy"] == theirs["policy"]:
        return version
    manifest = replace(
        new.manifest,
        data=f"{new.manifest.data}, with the Q-table of version {serving}",
        selections=[*inherited(old.manifest), *new.manifest.selections],
        started_from=version,
        settings={name: value for name, value in ours.items() if name not in Q_TABLE}
        | {name: theirs[name] for name in Q_TABLE if name in theirs},
        is_candidate=True,
    )
    return save_model(home, manifest, new.network, new.weights)


def score_policy(predictor: Predictor, unseen: pl.DataFrame, group: np.ndarray) -> dict[str, float]:
    """The tilt that its move would have left, in each of some unseen moves' places. The yardstick makes none."""
    moves = as_moves(unseen)
    if not len(group := group[moves.undisturbed()[group]]):
        raise CellError("The person moved their end of the table during the others.")
    turn_deg = np.degrees(Policy(**predictor.settings["policy"]).turn_rad(np.radians(moves.tilt)))
    error, naive_error = (float(-moves.instead(turn).reward[group].mean()) for turn in (turn_deg, 0.0))
    return {"error": error, "naive_error": naive_error, "samples": len(group)}
