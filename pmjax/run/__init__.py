"""Execution of learners: `simulate` for many runs, and `Agent` for one round at a time."""
