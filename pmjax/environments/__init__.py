"""The built-in environments, and their names on the command line and in study files."""

from pmjax.core.environment import Environment
from pmjax.environments.adaptive import Adaptive
from pmjax.environments.contextual import Contextual
from pmjax.environments.corrupted import Corrupted
from pmjax.environments.delayed import Delayed
from pmjax.environments.means import Bernoulli, Linear
from pmjax.environments.replay import Replay
from pmjax.environments.stochastic import Stochastic
from pmjax.environments.switching import Switching

ENVIRONMENTS: dict[str, type[Environment]] = {
    cls.get_snake_case_name(): cls
    for cls in (Stochastic, Corrupted, Switching, Replay, Adaptive, Bernoulli, Linear, Contextual, Delayed)
}
