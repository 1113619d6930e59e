"""One model at a time: CLs and limits, with the model built beforehand."""

import nextstat
import pyhf
from numpy.testing import assert_allclose

import histforge as hf
from tests.workspaces import two_bin
from validation.benchmarks import Comparison, timed
from validation.reference import DATA, read


def run():
    nextstat.set_threads(1)
    path = DATA / "pyhf/four-top/workspace.json"
    expected = read(DATA / "pyhf/four-top/expected.json")["test"]

    def ours():
        return hf.load(path).compile()

    def theirs():
        return nextstat.from_pyhf(path.read_text())

    seconds, result = timed(hf.cls, ours, 7)
    peer, answer = timed(lambda model: nextstat.hypotest(1.0, model), theirs)
    assert_allclose([result.observed, answer], expected["cls_obs"], 2e-4)
    yield Comparison("four-top: CLs with band", seconds, "NextStat", peer, 5)

    seconds, result = timed(hf.upper_limit, ours, 7)
    peer, answer = timed(lambda model: nextstat.upper_limit(model, method="root"), theirs, 1)
    assert_allclose([result.observed, answer[0]], expected["limit_obs"], 1e-3)
    assert_allclose(result.expected, expected["limit_exp"], 1e-3)
    yield Comparison("four-top: six limits", seconds, "NextStat", peer, 40)

    def pyhf_model():
        workspace = pyhf.Workspace(two_bin())
        model = workspace.model()
        return workspace.data(model), model

    seconds, result = timed(hf.cls, lambda: hf.load(two_bin()).compile(), 30)
    peer, answer = timed(
        lambda pair: pyhf.infer.hypotest(1.0, *pair, return_expected_set=True), pyhf_model, 30
    )
    assert_allclose([result.observed, answer[0]], 0.0525155, 1e-4)
    yield Comparison("two bins: CLs with band", seconds, "pyhf, NumPy", peer, 2)
