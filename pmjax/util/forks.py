"""Detection of a fork after JAX has started. JAX's threads do not survive a fork, so the child would deadlock."""

import os
import sys

_forked_after_jax = False


def _record_fork() -> None:
    global _forked_after_jax
    if "jax" in sys.modules:  # `import pmjax` imports this module, and must not import JAX
        from pmjax.util.jax_compat import has_started_backend

        _forked_after_jax = has_started_backend()


def watch_forks() -> None:
    """Register the fork handler that `check_not_forked` relies on. Windows has no fork."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=_record_fork)


def check_not_forked() -> None:
    if _forked_after_jax:
        raise RuntimeError(
            "This process was forked after JAX had started, so JAX would hang in it. Start worker processes with "
            "multiprocessing.get_context('spawn'). One call of simulate or sweep already uses every core."
        )
