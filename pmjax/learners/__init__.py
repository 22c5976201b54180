"""The built-in learners, and `LEARNERS`, which maps their command-line and study-file names to their classes."""

from pmjax.core.learner import Learner
from pmjax.learners.bobw import BOBW
from pmjax.learners.bobw_global import BOBWGlobal
from pmjax.learners.bobw_local import BOBWLocal
from pmjax.learners.bpmts import BPMTS
from pmjax.learners.cbp import CBP, RandCBP
from pmjax.learners.cbp_side import CBPside, RandCBPside
from pmjax.learners.e2d_pm_side import E2DPMSide
from pmjax.learners.exp_by_opt import ExpByOpt
from pmjax.learners.feed_exp3 import FeedExp3
from pmjax.learners.ids import IDS
from pmjax.learners.neighborhood_watch import NeighborhoodWatch2
from pmjax.learners.pm_dmed import PMDMED
from pmjax.learners.rex3 import REX3
from pmjax.learners.tsallis_inf import TsallisINF
from pmjax.learners.tspm import TSPM
from pmjax.learners.uniform import Uniform

LEARNERS: dict[str, type[Learner]] = {
    cls.get_snake_case_name(): cls
    for cls in (
        BOBW,
        BOBWLocal,
        BOBWGlobal,
        ExpByOpt,
        FeedExp3,
        TsallisINF,
        TSPM,
        BPMTS,
        CBP,
        RandCBP,
        NeighborhoodWatch2,
        PMDMED,
        CBPside,
        RandCBPside,
        E2DPMSide,
        IDS,
        REX3,
        Uniform,
    )
}
