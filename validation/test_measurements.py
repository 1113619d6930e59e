"""Best fits, errors and profile intervals of the published measurements."""

import pytest

import histforge as hf
from validation.reference import read


@pytest.mark.parametrize("name", ["four-top", "ttZ-3l", "ttbar-ljets", "open-data-ttbar"])
def test_fit_and_interval(name, data, device):
    expected = read(data / "pyhf" / name / "expected.json")["fit"]
    model = hf.load(data / "pyhf" / name / "workspace.json").compile(device=device)
    fit, interval, poi = hf.fit(model), hf.interval(model), expected["poi"]
    found = [fit.values[poi], interval.best, fit.uncertainties[poi], *interval.interval]
    wanted = [expected["mu_hat"], expected["mu_hat"], expected["mu_err"], *expected["mu_interval"]]
    if fit.at_bound:
        # The reference inverts a Hessian that curves down along the parameter on its bound, which
        # gives no covariance. With that parameter held, the error is the interval's half width.
        wanted[2] = (wanted[4] - wanted[3]) / 2
    assert fit.at_bound == (("mu_ZZ",) if name == "ttZ-3l" else ())
    assert found == pytest.approx(wanted, rel=0, abs=1e-3 * expected["mu_err"])
    statistic = hf.goodness_of_fit(model).statistic
    assert statistic == pytest.approx(2 * expected["half_deviance"], abs=1e-5)
