"""Q-learning from moves that have already been made, over and over until the table settles."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ...cell.errors import CellError
from .qlearning import ALPHA, GAMMA, Policy, reward, updated

SETTLED, MOST_SWEEPS = 1e-4, 3000
DISTURBED_DEG, DISTURBED_SHARE = 1.0, 0.2
LEAST_TURN_DEG = 0.7
"""Smaller moves say too little about how the table answers, beside the camera's noise."""


@dataclass(frozen=True)
class Moves:
    """Arrays of equal length, in degrees."""

    tilt: np.ndarray
    turn: np.ndarray
    next_tilt: np.ndarray
    reward: np.ndarray

    def response(self) -> float:
        """The tilt that a move takes out, for each degree that the cell file's table length says it should."""
        telling = np.abs(self.turn) >= LEAST_TURN_DEG
        if telling.sum() < 3:
            raise CellError(f"Replay needs at least three moves of {LEAST_TURN_DEG}° or more.")
        return float(np.median((self.tilt - self.next_tilt)[telling] / self.turn[telling]))

    def undisturbed(self) -> np.ndarray:
        """Which came out about as the response says. In the others, the person moved their end meanwhile."""
        surprise = np.abs(self.tilt - self.response() * self.turn - self.next_tilt)
        return surprise <= DISTURBED_DEG + DISTURBED_SHARE * np.abs(self.turn)

    def instead(self, turn: np.ndarray | float) -> "Moves":
        """What each would have come to with another turn, had the person done just the same."""
        next_tilt = self.next_tilt + self.response() * (self.turn - turn)
        gained = reward(next_tilt) - reward(self.next_tilt)
        return Moves(self.tilt, np.broadcast_to(turn, self.turn.shape), next_tilt, self.reward + gained)


def replay(
    q: np.ndarray, states: np.ndarray, actions: np.ndarray, rewards: np.ndarray, next_states: np.ndarray
) -> tuple[np.ndarray, list[dict[str, Any]]]:
    """The settled table, and each sweep's sum of Q, largest change and count of changed best actions, with
    those actions whenever they change.

    A sweep updates each pair once, by the mean of its transitions. Pairs with none keep their values.
    """
    counts, earned = np.zeros((*q.shape, len(q))), np.zeros(q.shape)
    np.add.at(counts, (states, actions, next_states), 1)
    np.add.at(earned, (states, actions), rewards)
    seen, tries, curve = counts.any(axis=2), np.maximum(counts.sum(axis=2), 1), []
    for sweep in range(1, MOST_SWEEPS + 1):
        before, q = (
            q,
            np.where(seen, updated(q, earned / tries, counts @ q.max(axis=1) / tries, ALPHA, GAMMA), q),
        )
        change, switched = np.abs(q - before).max(), (q.argmax(axis=1) != before.argmax(axis=1)).sum()
        curve.append(
            {
                "step": sweep,
                "q_sum": float(q.sum()),
                "largest_change": float(change),
                "switched": int(switched),
            }
            | ({"best": q.argmax(axis=1).tolist()} if switched or sweep == 1 else {})
        )
        if change < SETTLED:
            break
    return q, curve


def replay_moves(policy: Policy, moves: Moves) -> tuple[Policy, list[dict[str, Any]], np.ndarray]:
    """The policy after replay, its convergence, and how often each state and action was really tried.

    A real robot never explores, so its moves alone could never show that another action is better. Each
    move is therefore also replayed under every other turn, by the response that the moves themselves show.
    """
    states, turns = policy.states(moves.tilt), np.array(policy.turns_deg)
    tried = np.zeros((len(policy.q), len(turns)), int)
    np.add.at(tried, (states, np.abs(moves.turn[:, None] - turns).argmin(axis=1)), 1)
    outcomes, telling = [moves.instead(turn) for turn in turns], moves.undisturbed()
    q, curve = replay(
        np.array(policy.q),
        np.tile(states[telling], len(turns)),
        np.arange(len(turns)).repeat(telling.sum()),
        np.concatenate([outcome.reward[telling] for outcome in outcomes]),
        np.concatenate([policy.states(outcome.next_tilt[telling]) for outcome in outcomes]),
    )
    return replace(policy, q=q.tolist()), curve, tried
