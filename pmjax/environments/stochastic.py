"""The stochastic regime."""

from pmjax.core.types import HostOrDeviceArray
from pmjax.environments.distribution import FixedMeanEnvironment


class Stochastic(FixedMeanEnvironment):
    """Outcomes sampled independently from one `distribution`, [d].

    It lists the outcomes in the game's order. A pandas Series is matched to the outcomes by its labels, which are names
    or indices, and an outcome that it omits has probability 0. Probabilities are sampled to within 10⁻⁹.

    >>> Stochastic([0.4, 0.6])
    Stochastic(distribution=[0.4, 0.6])
    """

    is_builtin = True

    distribution: HostOrDeviceArray
