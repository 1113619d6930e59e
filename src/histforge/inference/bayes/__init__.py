"""Bayesian inference on any model: priors, batched Hamiltonian chains and credible intervals."""

from histforge.inference.bayes.result import Posterior
from histforge.inference.bayes.sampling import posterior

__all__ = ["Posterior", "posterior"]
