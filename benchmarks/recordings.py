"""Each model on real recordings: trained on NAME-train.parquet and scored on NAME-test.parquet.

python benchmarks/recordings.py FOLDER [--names reach motion dynamics contact] [--variant paper] [--seeds 0 1 2]
"""

import argparse
import tempfile
from pathlib import Path

from common import show, trained

from cobotstream.storage.tables import read_table
from cobotstream.workflows.training import evaluate

MODELS = {"reach": "reach", "motion": "motion", "dynamics": "dynamics", "contact": "dynamics"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--names", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--variant", choices=["default", "paper"], default="default")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    options = parser.parse_args()
    for name in options.names:
        training, test = (read_table(options.folder / f"{name}-{part}.parquet") for part in ("train", "test"))
        by_seed = []
        with tempfile.TemporaryDirectory() as scratch:
            for seed in options.seeds:
                home, timing = trained(Path(scratch), MODELS[name], training, seed, variant=options.variant)
                by_seed.append(evaluate(home, MODELS[name], test)[0] | timing)
        show(f"{name}, {options.variant}", by_seed)


if __name__ == "__main__":
    main()
