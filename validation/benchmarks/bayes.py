"""1,000 effective samples of the POI on four-top, beside NextStat's NUTS.

NextStat runs one short chain. Its warm-up is counted as it ran, with a fifth of its default
length, and its sampling is scaled to 1,000 effective samples. Both use ArviZ's lesser of the bulk
and the tail value. Our time includes the fits, the warm-up and the convergence checks.
"""

import nextstat
import numpy as np

import histforge as hf
from histforge.inference.bayes.result import arviz
from validation.benchmarks import Comparison, timed
from validation.reference import DATA

WANTED, WARM_UP, DRAWS = 1000, 100, 600
# The POI's posterior mean from 64 plain HMC chains on autograd's gradient of the NLL. The peer's
# short chain lies several of its errors higher, so it cannot serve as the check.
MEAN, MEAN_ERROR = 2.219, 0.012


def run():
    path, az = DATA / "pyhf" / "four-top" / "workspace.json", arviz()
    workspace = hf.load(path)
    seconds, ours = timed(
        lambda model: hf.posterior(model, effective_samples=WANTED), workspace.compile, repeats=2
    )

    def nuts(draws):
        options = {"n_chains": 1, "n_warmup": WARM_UP, "init_strategy": "mle", "seed": 1}
        return timed(
            lambda model: nextstat.sample(model, n_samples=draws, **options),
            lambda: nextstat.HistFactoryModel.from_workspace(path.read_text(encoding="utf-8")),
            repeats=1,
        )

    warm_up, _ = nuts(4)
    total, theirs = nuts(DRAWS)
    draws = np.array(theirs["posterior"][ours.poi])
    effective = min(float(az.ess(draws, method=method)) for method in ("bulk", "tail"))
    error = np.hypot(MEAN_ERROR, ours.std / np.sqrt(ours.effective_samples))
    assert abs(ours.mean - MEAN) < 4 * error, ours.mean
    job = f"four-top: 1,000 effective samples (mean {ours.mean:.2f}, peer's {draws.mean():.2f})"
    peer = warm_up + (total - warm_up) * WANTED / effective
    yield Comparison(job, seconds, "NextStat NUTS", peer, 5)
