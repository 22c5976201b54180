"""Exploration by optimisation: the convex program, its certificate and its solver. It computes in float64.

program.py             the constants of a game, the objective and the dual bound
warm_start.py          the primal-dual iterate, and its transport to a new q and η
certificate.py         the value and the lower bound of an iterate
method.py              the interface of a method, and the barriers
interior_point.py      Newton's step, with a metric for each leader
projected_gradient.py  accelerated projected-gradient steps, with one metric for all leaders
linear_systems.py      the linear solve in a step
selection.py           the methods' size limits, and the default method
solver.py              the outer loop
api.py                 the public `solve_exo`
"""
