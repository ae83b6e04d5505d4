"""The four models and their variants, by name."""

from ..cell.errors import CellError
from ..storage.home import Home
from ..storage.modelstore import load_model
from .balance.features import BalancePredictor
from .balance.paper import PaperBalancePredictor
from .dynamics.features import DynamicsPredictor
from .dynamics.paper import PaperDynamicsPredictor
from .motion.features import MotionPredictor
from .motion.paper import PaperMotionPredictor
from .predictor import Predictor
from .reach.features import ReachPredictor
from .reach.paper import PaperReachPredictor

PREDICTORS = {
    kind.name: kind for kind in (ReachPredictor, MotionPredictor, DynamicsPredictor, BalancePredictor)
}
_PAPERS = PaperReachPredictor, PaperMotionPredictor, PaperDynamicsPredictor, PaperBalancePredictor
_VARIANTS = {"default": PREDICTORS, "paper": {kind.name: kind for kind in _PAPERS}}


def load_predictor(home: Home, model: str, version: str | None = None) -> Predictor:
    stored = load_model(home, model, version)
    if (variant := stored.manifest.variant) not in _VARIANTS:
        raise CellError(f"Version {stored.version} of {model} is of the unknown variant {variant!r}.")
    return _VARIANTS[variant][model](stored)
