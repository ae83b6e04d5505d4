"""How many moves Q-learning needs to reach the optimal policy, with replay and without, in the paper's world.

    python benchmarks/replay.py [--exploration 0.1 0.3]

An episode is one move. Both learners explore alike, and value iteration defines the optimum.
"""

import argparse
import json

import numpy as np

from cobotstream.models.balance.qlearning import GAMMA, five_moves, updated
from cobotstream.models.balance.replay import replay

SEEDS, EPISODES = 100, 2000
AFTER, EARNED = five_moves()


def optimal_moves() -> np.ndarray:
    q = np.zeros((5, 5))
    for _ in range(500):
        q = EARNED + GAMMA * q.max(axis=1)[AFTER]
    return np.isclose(q, q.max(axis=1, keepdims=True))


def episodes_needed(seed: int, exploration: float, replays: bool, optimal: np.ndarray) -> float:
    """Until every greedy move is optimal and stays so; infinite if it is not by the last episode."""
    rng, q, tried, needed = np.random.default_rng(seed), np.zeros((5, 5)), np.zeros((5, 5), bool), np.inf
    for episode in range(1, EPISODES + 1):
        tilt, explores, chances = rng.integers(5), rng.random() < exploration, rng.random(5)
        move = (chances * (explores | (q[tilt] == q[tilt].max()))).argmax()
        if not replays:
            q[tilt, move] = updated(q[tilt, move], EARNED[tilt, move], q[AFTER[tilt, move]].max())
        elif not tried[tilt, move]:  # this world is deterministic, so a repeated move changes no replay
            tried[tilt, move] = True
            q, _ = replay(q, *tried.nonzero(), EARNED[tried], AFTER[tried])
        is_optimal = (optimal | (q < q.max(axis=1, keepdims=True))).all()
        needed = min(needed, episode) if is_optimal else np.inf
    return needed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--exploration", type=float, nargs="+", default=[0.1, 0.3])
    for exploration in parser.parse_args().exploration:
        for replays in (False, True):
            needed = [episodes_needed(seed, exploration, replays, optimal_moves()) for seed in range(SEEDS)]
            figures = {"reached": np.isfinite(needed).mean(), "median_episodes": np.median(needed)}
            print(json.dumps({"exploration": exploration, "replay": replays} | figures), flush=True)


if __name__ == "__main__":
    main()
