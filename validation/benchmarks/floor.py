"""Our times beside the least that their arithmetic, bytes and torch calls could take."""

import torch
from torch.overrides import TorchFunctionMode

import histforge as hf
from histforge.inference.fitter import Fitter
from histforge.solver import minimise
from tests.workspaces import two_bin
from validation.benchmarks import Comparison, timed
from validation.benchmarks._synthetic import large_workspace


class Calls(TorchFunctionMode):
    count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.count += function.__name__ != "__get__"
        return function(*args, **(kwargs or {}))


def newton_step(model, repeats):
    """Return the mean time of a step of the background-only fit."""
    steps, expand = [], model.expand
    model.expand = lambda *arguments: steps.append(1) or expand(*arguments)
    with model.running():
        fitter = Fitter(model)
        fits = fitter.fits().fixing(model.poi_index, 0.0)
        seconds, _ = timed(lambda _: minimise(fitter.problem(fits), fits.start), repeats=repeats)
    return seconds * repeats / len(steps)


def run():
    square, long = (
        torch.rand(1000, 1000, dtype=torch.float64),
        torch.rand(5 * 10**7, dtype=torch.float64),
    )
    flops = 2e9 / timed(lambda _: square @ square)[0]
    bandwidth = 4e8 / timed(lambda _: long.sum())[0]
    small = long[:4]
    with torch.inference_mode():
        call = timed(lambda _: [small + small for _ in range(1000)], repeats=20)[0] / 1000

    model = hf.load(two_bin()).compile()
    with Calls() as calls:
        hf.cls(model)
    seconds = timed(lambda _: hf.cls(model), repeats=30)[0]
    floor = f"{calls.count:,} torch calls at {call * 1e6:.2f} µs"
    yield Comparison("Two bins: CLs", seconds, floor, calls.count * call)

    model = hf.load(large_workspace(50)).compile()
    # Half of the symmetric JᵀWJ, and its Cholesky factor.
    product = model.bins * model.shared**2 + model.shared**3 / 3
    # A step has about two Hessian products and three solves. The sparse shifts are read for the
    # value, the Jacobian, the diagonal, and twice for each product. J is written, read for the
    # gradient, for JᵀWJ and for the step's effect, and twice for each solve.
    shifts = sum(2 * len(sample.morphs) * len(sample.nominal) for sample in model.spec.samples())
    traffic = 7 * 12 * shifts + 10 * 8 * model.bins * model.shared
    floor = (
        f"{product / 1e9:.1f} GFLOP at {flops / 1e9:.0f} GFLOP/s, "
        f"and {traffic / 1e9:.1f} GB at {bandwidth / 1e9:.0f} GB/s"
    )
    seconds = newton_step(model, 2)
    yield Comparison(
        "5,000 bins: a Newton step", seconds, floor, product / flops + traffic / bandwidth
    )
