"""The exception and warning classes of pmjax. Code distinguishes errors by class, never by message text."""


class InputError(ValueError):
    """An argument, file or user-defined component is invalid. The command line prints it without a traceback.

    >>> issubclass(InputError, ValueError)
    True
    """


class SizeLimitError(InputError):
    """A size exceeds a documented limit."""


class UnsupportedGameError(InputError):
    """A learner or an environment does not support the game that it was given."""


class FailedRunsWarning(RuntimeWarning):
    """Some runs produced invalid probabilities, so their regret is NaN.

    >>> issubclass(FailedRunsWarning, RuntimeWarning)
    True
    """


class ConvergenceWarning(RuntimeWarning):
    """A solver did not reach its tolerance in some rounds.

    >>> issubclass(ConvergenceWarning, RuntimeWarning)
    True
    """


class DivergedReplayWarning(RuntimeWarning):
    """A replayed run has another regret than the stored run.

    >>> issubclass(DivergedReplayWarning, RuntimeWarning)
    True
    """
