"""Detection of tables that hold rewards instead of losses."""

import re
from collections.abc import Iterable

from pmjax.util.errors import InputError

_REWARD_TERM = r"reward|pay-?off|gain|profit|revenue|utilit(y|ie)"
_REWARD_TITLE = re.compile(rf"(mean |expected )?({_REWARD_TERM})s?([ _](matrix|table))?( ?[(\[].*)?", re.IGNORECASE)
_REWARD_WORD = re.compile(rf"({_REWARD_TERM}|click|clicked|clickthrough|ctr|conversion|converted)s?")
_LOSS_WORD = re.compile(r"loss|losses|costs?|regret|lost|missed|no|not|neg|negative|negated")


def reject_reward_titles(titles: Iterable[str]) -> None:
    """Raise an `InputError` if a title, sheet name or key of a game is a term such as "payoff matrix"."""
    for title in titles:
        if _REWARD_TITLE.fullmatch(title):
            raise InputError(
                f"{title!r} says that more is better, but a game has losses. Negate it, and call it 'loss'."
            )


def find_reward_label(labels: Iterable[str]) -> str | None:
    """Return the first of `labels` that has a word such as "reward" or "click", and none such as "loss".

    >>> find_reward_label(["click_loss", "bargain", "ad1Clicks"])
    'ad1Clicks'
    """
    for label in labels:
        words = [word.lower() for word in re.findall(r"(?i:pay-off)|[A-Z]?[a-z]+|[A-Z]+(?![a-z])", label)]
        if any(map(_REWARD_WORD.fullmatch, words)) and not any(map(_LOSS_WORD.fullmatch, words)):
            return label
    return None
