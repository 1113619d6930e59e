"""Likelihoods written against the model protocol, as a user would."""

import math

import numpy as np
import torch

import histforge as hf


def _nll(mean, data):
    rate, count = mean[:, :-1], data[:, :-1]
    poisson = (rate - count.xlogy(rate) + (count + 1).lgamma()).sum(1)
    return poisson + (mean[:, -1] - data[:, -1]) ** 2 / 2 + math.log(2 * math.pi) / 2


class Counting(hf.Model):
    """Poisson counts on a background that one standard normal parameter shifts."""

    def __init__(self, signal, background, shift, observed, name="alpha", device="cpu"):
        parameters = [hf.Parameter("mu", 1.0, 0.0, 10.0), hf.Parameter(name, 0.0, -5.0, 5.0)]
        super().__init__(parameters, [*observed, 0.0], "mu", device)
        self.signal, self.background, self.shift = map(self.tensor, (signal, background, shift))

    def expected_data(self, theta):
        mu, alpha = theta[:, :1], theta[:, 1:]
        return torch.cat([mu * self.signal + self.background + alpha * self.shift, alpha], 1)

    def nll(self, theta, data=None):
        data = self.observed if data is None else data
        return _nll(self.expected_data(theta), data)

    def half_deviance(self, theta, data):
        return self.nll(theta, data) - _nll(data, data)

    def sample(self, theta, generator):
        mean = self.expected_data(theta).cpu().numpy()
        return self.tensor(np.c_[generator.poisson(mean[:, :-1]), generator.normal(mean[:, -1])])

    def priors(self):
        return {self.names[1]: (float(self.observed[0, -1]), 1.0)}

    def bin_labels(self):
        return {"SR": slice(0, len(self.signal))}


class Measurement(hf.Model):
    """The least that a model needs: one Gaussian measurement of the POI."""

    def __init__(self, value, sigma, poi="mu", device="cpu"):
        super().__init__([hf.Parameter(poi, 1.0)], [value], poi, device)
        self.sigma = sigma

    def expected_data(self, theta):
        return theta

    def nll(self, theta, data=None):
        data = self.observed if data is None else data
        return ((theta - data)[:, 0] / self.sigma) ** 2 / 2 + math.log(self.sigma)
