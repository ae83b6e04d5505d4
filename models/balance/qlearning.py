"""Tabular Q-learning of which move levels a table. It explores only here, on a simulated table."""

from dataclasses import dataclass
from typing import Any

import numpy as np

EDGES_DEG = [-7, -4, -2.2, -1.2, -0.6, -0.25, 0.25, 0.6, 1.2, 2.2, 4, 7]
TURNS_DEG = [-8.5, -5.5, -3.1, -1.7, -0.9, -0.4, 0, 0.4, 0.9, 1.7, 3.1, 5.5, 8.5]
ALPHA, GAMMA = 0.1, 0.9
EXPLORATION = 0.3
MOVES, MOVES_AN_EPISODE = 60_000, 3
MAX_TILT_DEG = 11
SETTLED = 0.95
"""The paper's formula is not in its text. For us, the sum of Q has settled once it reaches this share of its last."""


@dataclass(frozen=True)
class Policy:
    edges_deg: list[float]
    turns_deg: list[float]
    q: list[list[float]]
    """A row for each span of tilt between the edges, and a column for each turn."""

    def states(self, tilt_deg: np.ndarray) -> np.ndarray:
        return np.searchsorted(self.edges_deg, tilt_deg)

    def state_name(self, state: int) -> str:
        edges_deg = self.edges_deg
        if state in (0, len(edges_deg)):
            return f"below {edges_deg[0]:g}°" if state == 0 else f"above {edges_deg[-1]:g}°"
        return f"{edges_deg[state - 1]:g}° to {edges_deg[state]:g}°"

    def turn_rad(self, tilt_rad: np.ndarray) -> np.ndarray:
        best_deg = np.take(self.turns_deg, np.argmax(self.q, axis=1))
        return np.radians(best_deg[self.states(np.degrees(tilt_rad))])


def reward(left_deg: Any) -> Any:
    """A move costs the tilt that it leaves, in degrees."""
    return -abs(left_deg)


def updated(q: Any, earned: Any, best_next: Any, alpha: Any = ALPHA, gamma: Any = GAMMA) -> Any:
    """One step of Q-learning, for numbers or arrays."""
    return (1 - alpha) * q + alpha * (earned + gamma * best_next)


def learn_policy(seed: int) -> tuple[Policy, list[dict[str, Any]]]:
    """The policy, and the sum of Q and best actions on the way. Moves come out up to a tenth too long or short."""
    rng = np.random.default_rng(seed)
    edges_deg = np.array(EDGES_DEG)
    q = np.zeros((len(EDGES_DEG) + 1, len(TURNS_DEG)))
    tilt_deg, curve = 0.0, []
    for move in range(MOVES):
        if move % MOVES_AN_EPISODE == 0 or abs(tilt_deg) > MAX_TILT_DEG:  # the person shifts their end
            tilt_deg = rng.uniform(-MAX_TILT_DEG, MAX_TILT_DEG)
        state = edges_deg.searchsorted(tilt_deg)
        action = rng.integers(len(TURNS_DEG)) if rng.random() < EXPLORATION else q[state].argmax()
        tilt_deg -= TURNS_DEG[action] * rng.uniform(0.9, 1.1)
        q[state, action] = updated(
            q[state, action], reward(tilt_deg), q[edges_deg.searchsorted(tilt_deg)].max()
        )
        if (move + 1) % (MOVES // 100) == 0:
            episode = (move + 1) // MOVES_AN_EPISODE
            curve.append({"step": episode, "q_sum": float(q.sum()), "best": q.argmax(axis=1).tolist()})
    return Policy(EDGES_DEG, TURNS_DEG, q.tolist()), curve


def five_moves() -> tuple[np.ndarray, np.ndarray]:
    """The paper's world: the next state and the reward, for each of five tilts and five moves.

    A move takes out the tilt that it is named for. The paper's text gives only one reward, 0.1 for
    levelling `down`, and the signs of the rest. Here each class nearer to level earns 0.1, each further
    costs it, and so does leaving the table as tilted as it was.
    """
    tilt, move = np.arange(-2, 3)[:, None], np.arange(-2, 3)
    nearer = np.abs(tilt) - np.abs(tilt - move)
    return np.clip(tilt - move, -2, 2) + 2, 0.1 * np.where((nearer == 0) & (tilt != 0), -1, nearer)


def learn_five_moves(
    runs: int, seed: int, alpha: Any = ALPHA, gamma: Any = GAMMA, episodes: int = 2000
) -> tuple[np.ndarray, np.ndarray]:
    """Each run's Q-table, and its sum after each episode. The person picks a tilt, and the robot answers greedily."""
    rng, run, (after, earned) = np.random.default_rng(seed), np.arange(runs), five_moves()
    q, sums = np.zeros((runs, 5, 5)), np.zeros((runs, episodes))
    for episode, tilt in enumerate(rng.integers(5, size=(episodes, runs))):
        values = q[run, tilt]
        move = ((values == values.max(axis=1, keepdims=True)) * rng.random(values.shape)).argmax(axis=1)
        best_next = q[run, after[tilt, move]].max(axis=1)
        q[run, tilt, move] = updated(values[run, move], earned[tilt, move], best_next, alpha, gamma)
        sums[:, episode] = q.sum(axis=(1, 2))
    return q, sums


def sweep_row(alpha: float, gamma: float, q: np.ndarray, sums: np.ndarray) -> dict[str, float]:
    """How some runs of `learn_five_moves` ended, and how soon."""
    curve = sums.mean(axis=0)
    return {
        "alpha": alpha,
        "gamma": gamma,
        "sum_of_q": curve[-1],
        "episodes_to_settle": int(
            (np.abs(curve - curve[-1]) > (1 - SETTLED) * abs(curve[-1])).cumsum().argmax()
        )
        + 1,
        "percent_optimal": 100 * np.all(q.argmax(axis=2) == five_moves()[1].argmax(axis=1), axis=1).mean(),
    }
