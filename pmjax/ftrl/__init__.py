"""Follow-the-regularised-leader (FTRL) and its components: a regulariser, a learning rate and an explorer.

Subclass `FTRL` and return the three components from `parts`, as the built-in learners do, or pass them to `Composed`.
"""

from pmjax.core.wrappers import player_for
from pmjax.ftrl.arms import Arms
from pmjax.ftrl.by_size import BySize
from pmjax.ftrl.capped import Capped
from pmjax.ftrl.clipped_losses import ClippedLosses
from pmjax.ftrl.components import Explorer, Leader, Parts, Play, Rate, ScaledGame, Sizes
from pmjax.ftrl.hybrid import ShannonHybrid, TsallisHybrid
from pmjax.ftrl.learner import FTRL, Composed
from pmjax.ftrl.least_squares import LeastSquares
from pmjax.ftrl.mixing import Mixing, ScheduledMixing
from pmjax.ftrl.optimizing import Optimizing
from pmjax.ftrl.rates import EntropyRate, FixedRate, MatchingRate, MixingRate, PowerRate, RootRate, ValueRate
from pmjax.ftrl.regularizers import Conjugate, Regularizer, Shannon, Tsallis, Weights
from pmjax.ftrl.separable.regularizer import LogBarrier, SeparableRegularizer

__all__ = [
    "FTRL",
    "Arms",
    "BySize",
    "Capped",
    "ClippedLosses",
    "Composed",
    "Conjugate",
    "EntropyRate",
    "Explorer",
    "FixedRate",
    "Leader",
    "LeastSquares",
    "LogBarrier",
    "MatchingRate",
    "Mixing",
    "MixingRate",
    "Optimizing",
    "Parts",
    "Play",
    "PowerRate",
    "Rate",
    "Regularizer",
    "RootRate",
    "ScaledGame",
    "ScheduledMixing",
    "SeparableRegularizer",
    "Shannon",
    "ShannonHybrid",
    "Sizes",
    "Tsallis",
    "TsallisHybrid",
    "ValueRate",
    "Weights",
    "player_for",
]
