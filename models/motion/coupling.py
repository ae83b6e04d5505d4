"""The coupling layer of Chen, Li and Li: which of a sequence's frames are its key frames.

The Laplacian score is that of He, Cai and Niyogi (2005), and ISODATA that of Ball and Hall (1965).
The paper's own formulas and settings are not in its text, so these constants are ours.
"""

import numpy as np

KEY_FRAMES = 6
NEIGHBOURS = 5
BEST_FEATURES = 3
ROUNDS = 4
SPLIT, MERGE = 0.25, 0.05
"""A cluster splits above the first, and two merge below the second. Both are shares of the frames' variance."""


def key_frames(frames: np.ndarray) -> np.ndarray:
    """For `(batch, frames, features)`, `(batch, KEY_FRAMES)` ascending indices. The last repeats, to fill."""
    frames = frames.astype(np.float64)
    best = laplacian_scores(frames).argsort(axis=1)[:, None, :BEST_FEATURES]
    apart = _squared_distances(frames, frames)
    members = isodata(frames, local_extremes(np.take_along_axis(frames, best, axis=2)))
    # The frame with the least squared distance to the rest of its cluster is the one nearest to its centre.
    keys = np.where(members, members @ apart, np.inf).argmin(axis=2)
    sizes = members.sum(axis=2)
    largest = np.argsort(-sizes, axis=1, kind="stable")[:, :KEY_FRAMES]
    keys = np.take_along_axis(np.where(sizes, keys, -1), largest, axis=1)
    return np.sort(np.where(keys < 0, keys.max(axis=1, keepdims=True), keys), axis=1)


def laplacian_scores(frames: np.ndarray) -> np.ndarray:
    """For each feature: low if it differs little between neighbouring frames, beside its variance."""
    apart = _squared_distances(frames, frames)
    is_near = apart <= np.partition(apart, NEIGHBOURS, axis=2)[..., NEIGHBOURS, None]
    heat = apart.mean(axis=(1, 2), keepdims=True) + 1e-12
    similarity = np.exp(-apart / heat) * (is_near | is_near.swapaxes(1, 2)) * (1 - np.eye(frames.shape[1]))
    degree = similarity.sum(axis=2, keepdims=True)
    centred = frames - (degree * frames).sum(axis=1, keepdims=True) / degree.sum(axis=1, keepdims=True)
    variance = (degree * centred**2).sum(axis=1)
    return 1 - (centred * (similarity @ centred)).sum(axis=1) / (variance + 1e-12)


def local_extremes(curves: np.ndarray) -> np.ndarray:
    """Which frames are a peak or a trough of any of these curves. The first and the last always are."""
    slopes = np.diff(curves, axis=1)
    return np.pad(np.any(slopes[:, 1:] * slopes[:, :-1] < 0, axis=2), [(0, 0), (1, 1)], constant_values=True)


def isodata(frames: np.ndarray, is_seed: np.ndarray) -> np.ndarray:
    """Which frames each cluster holds, `(batch, clusters, frames)`. There is room for as many clusters as frames."""
    batch, places = np.arange(len(frames)), np.arange(frames.shape[1])
    variance = frames.var(axis=1).sum(axis=1)
    centres, alive = frames.copy(), is_seed.copy()
    for _ in range(ROUNDS):
        members = _assign(frames, centres, alive)
        sizes = members.sum(axis=2)
        alive, centres = sizes > 0, members @ frames / np.maximum(sizes, 1)[..., None]

        # Merge: a centre too near an earlier one goes, and its frames move over in the next round.
        crowded = _squared_distances(centres, centres) < MERGE * variance[:, None, None]
        alive &= ~np.any(crowded & alive[:, None] & (places[:, None] > places), axis=2)

        # Split: the widest cluster becomes two, either side of its centre along its widest feature.
        spreads = members @ frames**2 / np.maximum(sizes, 1)[..., None] - centres**2
        widest, free = (spreads.sum(axis=2) * alive).argmax(axis=1), alive.argmin(axis=1)
        spread = spreads[batch, widest].clip(min=0)
        splits = np.flatnonzero((spread.sum(axis=1) > SPLIT * variance) & (alive.sum(axis=1) < KEY_FRAMES))
        step = (np.sqrt(spread) * (spread == spread.max(axis=1, keepdims=True)))[splits] / 2
        centres[splits, free[splits]] = centres[splits, widest[splits]] + step
        centres[splits, widest[splits]] -= step
        alive[splits, free[splits]] = True
    return _assign(frames, centres, alive)


def _assign(frames: np.ndarray, centres: np.ndarray, alive: np.ndarray) -> np.ndarray:
    nearest = np.where(alive[..., None], _squared_distances(centres, frames), np.inf).argmin(axis=1)
    return nearest[:, None] == np.arange(centres.shape[1])[:, None]


def _squared_distances(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    squares = np.vecdot(first, first)[..., None] + np.vecdot(second, second)[:, None]
    return np.maximum(squares - 2 * first @ second.swapaxes(1, 2), 0)
