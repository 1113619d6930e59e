"""Batched, bounded minimisation that knows no physics."""

from histforge.solver.dense import DenseExpansion, autograd_expansion
from histforge.solver.newton import Minimum, minimise
from histforge.solver.problem import Expansion, Penalty, Problem, Restarts
from histforge.solver.search import search_globally, try_restarts
from histforge.solver.step import solve_newton

__all__ = [
    "DenseExpansion",
    "Expansion",
    "Minimum",
    "Penalty",
    "Problem",
    "Restarts",
    "autograd_expansion",
    "minimise",
    "search_globally",
    "solve_newton",
    "try_restarts",
]
