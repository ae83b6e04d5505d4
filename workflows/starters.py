"""Starter models, trained once on simulated data so that the demo has something to serve.

Small networks gain little from threads, so two processes each train a share of them.
"""

import sys
import time
from contextlib import ExitStack
from typing import Any

from filelock import FileLock

from ..cell.progress import Progress, quiet
from ..storage.home import Home
from ..storage.modelstore import MODELS, STARTER, versions
from ..streams.processes import child, python_module

STARTERS = dict.fromkeys(MODELS, STARTER)
SEED = 1000
"""Far from the seeds of simulated cells, so that the demo shows the models what they have not seen."""

_SHARES = (("balance", "reach"), ("dynamics", "motion"))
_EFFORT = {"reach": 0.3, "motion": 0.1, "dynamics": 0.3, "balance": 0.15}


def ensure_starters(home: Home, progress: Progress = quiet) -> None:
    """Train whichever starters this home lacks."""
    home.models.mkdir(parents=True, exist_ok=True)
    with FileLock(home.models / ".starters.lock"), ExitStack() as stack:
        shares = [[model for model in share if STARTER not in versions(home, model)] for share in _SHARES]
        trainers = [
            stack.enter_context(
                child(f"trainer-{share[0]}", python_module(__name__, home.path, *share), home.logs)
            )
            for share in shares
            if share
        ]
        while trainers:
            time.sleep(0.2)
            for trainer in list(trainers):
                if trainer.process.poll() == 0:
                    trainers.remove(trainer)
                elif trainer.process.returncode:
                    trainer.check()
                reports = (
                    line.split("\t")
                    for line in trainer.output().split("\n")[:-1]
                    if line.startswith("progress\t")
                )
                for step, done in {step: done for _, step, done in reports}.items():
                    progress(step, float(done))


def simulated_examples(model: str, seed: int, share: float = 1.0) -> Any:
    """A plain table for this model, of the size that a starter trains on, or a share of that."""
    from ..devices.simulator import datasets

    if model == "dynamics":
        return datasets.joints_table(round(30 * share), seed)
    if model == "balance":
        return datasets.image_table(round(1000 * share), seed, lengths_m=(1.05, 1.15))
    markers, skeletons = datasets.person_tables(round(60 * share), seed)
    return markers if model == "reach" else skeletons


def _train_share(home: Home, models: list[str]) -> None:
    import torch

    from .training import train

    def report(step: str, done: float) -> None:
        print("progress", f"{step} on simulated data", done, sep="\t", flush=True)

    torch.set_num_threads(1)
    for model in models:
        report(f"Training {model}", 0)
        table = simulated_examples(model, SEED)
        train(
            home, model, table, "simulated", seed=SEED, effort=_EFFORT[model], starter=True, progress=report
        )


if __name__ == "__main__":
    _train_share(Home.at(sys.argv[1]), sys.argv[2:])
