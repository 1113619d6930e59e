"""Scans joined point by point, and rows of points that have no signal."""

import csv
import io
import math
from dataclasses import replace

import numpy as np
import pytest
from matplotlib.figure import Figure

import histforge as hf
from tests.scanned import YIELDS, background


def scan(events, values=None, labels=None, **options):
    signals = hf.load_signals({"SR": [[n, n] for n in events]}, values=values, labels=labels)
    return hf.scan(background(), signals, workers=1, **options)


def test_generated_names_are_matched_by_their_values():
    first = scan([5, 1], [(100, 0), (200, 0)], ["m1", "m2"])
    second = scan([3, 2], [(0, 200), (0, 300)], ["m2", "m1"])
    best = hf.Scan.best_of({"A": first, "B": second})
    assert [(row.values, row.region, row.cls) for row in best] == [
        ((100, 0), "A", first[0].cls),
        ((200, 0), "B", second[0].cls),
        ((300, 0), "B", second[1].cls),
    ]
    assert len({row.name for row in best}) == 3


def test_points_without_values_are_matched_by_position_only_in_equal_tables():
    best = hf.Scan.best_of({"A": scan([5, 1]), "B": scan([3, 2])})
    assert [row.region for row in best] == ["A", "B"]
    for one, other in (
        (scan([5, 1]), scan([3, 2, 1])),
        (scan([5, 1]), scan([3, 2], [1, 2])),
        (scan([5], [1], ["mass"]), scan([3], [1], ["lifetime"])),
    ):
        with pytest.raises(hf.InputError, match="neither names of their own"):
            hf.Scan.best_of({"A": one, "B": other})


def test_one_name_for_two_mass_points_is_refused():
    points = ({"p": {"yields": YIELDS["m400_0"], "values": [mass]}} for mass in (100, 200))
    with pytest.raises(hf.InputError, match=r"'p' the values \(100,\) and \(200,\)"):
        hf.Scan.best_of({str(i): hf.scan(background(), each) for i, each in enumerate(points)})


@pytest.mark.parametrize(
    "options",
    [
        {"mu": 2},
        {"cl": 0.9},
        {"quantiles": [0.5]},
        {"limits": False},
        {"statistic": "q"},
        {"expected": "prefit"},
        {"global_search": False},
    ],
    ids=str,
)
def test_scans_with_different_settings_are_not_joined(options):
    other = hf.load_scan(scan([3], **{"limits": True} | options).to_list())
    with pytest.raises(hf.InputError, match=f"different settings: {next(iter(options))} is"):
        hf.Scan.best_of({"A": scan([5], limits=True), "B": other})


def test_values_that_do_not_line_up_make_no_plane():
    names = ("m5_100_1", "m50_100_1", "m50_200_1", "m70_100_1")
    with pytest.raises(hf.InputError, match="do not line up"):
        hf.contours(hf.scan(background(), dict.fromkeys(names, YIELDS["m400_0"])))


@pytest.fixture(scope="module")
def with_a_hole():
    """An excluded grid whose middle point has no signal."""
    masses = [(x, y) for x in range(3) for y in range(3)]
    grid = scan([20] * 9, masses, cross_sections=lambda x, y: 1.0 + x)
    row = grid[1, 1]
    cls = replace(row.cls, log_observed=0.0, log_expected=(0.0,) * 5)
    limit = replace(row.limit, observed=math.inf, expected=(math.inf,) * 5)
    empty = replace(row, cls=cls, limit=limit)
    return replace(grid, rows=tuple(empty if each is row else each for each in grid))


def test_the_contour_goes_around_a_point_with_no_signal(with_a_hole):
    (ring,) = np.array(hf.contours(with_a_hole).lines["observed"])
    assert np.allclose(ring[0], ring[-1])
    assert (ring.min(0) < 1).all() and (ring.max(0) > 1).all()
    ax = hf.plot.exclusion(with_a_hole, colour=True, ax=Figure().add_subplot())
    ax.figure.savefig(io.BytesIO())
    (allowed,) = (line for line in ax.lines if line.get_label() == "Allowed point")
    assert allowed.get_xydata().tolist() == [[1, 1]]
    assert ax.figure.axes[1].get_ylabel() == "Observed limit on cross section"


def test_a_point_with_no_signal_has_no_limit_in_any_form(with_a_hole):
    row = with_a_hole.to_list()[4]
    assert (row["CLs_obs"], row["limit_obs"], row["xsec_limit_obs"]) == (1, None, None)
    assert hf.load_scan(with_a_hole.to_list()) == with_a_hole
    line = list(csv.DictReader(io.StringIO(with_a_hole.to_csv())))[4]
    assert (line["status"], line["CLs_obs"], line["xsec_limit_obs"]) == ("ok", "1.0", "inf")
