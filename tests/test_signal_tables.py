"""Tables and names are read as their authors meant them, or refused."""

import io
import math

import numpy as np
import pandas as pd
import pytest

import histforge as hf
from histforge.scanning.cross_sections import CrossSections
from histforge.workspace.point_names import values_in
from tests.scanned import YIELDS, background

BINS = {"CR": 1, "SR": 2}


def stream(text):
    return io.BytesIO(text.encode())


def read(text):
    return hf.load_signals(stream(text)).bind(BINS)


@pytest.mark.parametrize(
    "text",
    [
        "name,SR[0],SR[1],SR[0] unc,SR[1] unc\na,10,-8,30%,25 %\n",
        "name,SR[1] unc,SR[0]_uncertainty,SR[0],SR[1]\na,25%,3,10,-8\n",
        "name,channel,bin,yield,uncertainty\na,SR,0,10,30%\na,SR,1,-8,2\n",
        "name,channel,bin,Unc,yield\na,SR,0,3,10\na,SR,1,25%,-8\n",
    ],
)
def test_an_uncertainty_in_percent_is_relative_to_its_yield(text):
    (point,) = hf.load_signals(stream(text)).select("a").bind(BINS)
    assert point.yields == {"SR": [10, -8]} and point.values == ()
    assert point.uncertainties == {"SR": pytest.approx([3, 2])}


def test_a_value_in_percent_is_a_fraction():
    (point,) = read("name,branching,CR,norm_uncertainty\na,50%,3,20%\n")
    assert (point.values, point.norm_uncertainty) == ((0.5,), 0.2)


@pytest.mark.parametrize(
    "heading", ["error", "err", "stat", "MCstat", "Stat. error", "yerr", "sigma", "±", "unc (%)"]
)
def test_an_uncertainty_is_never_a_coordinate(heading):
    for text in (f"name,{heading},CR\na,5,14\n", f"name,{heading},channel,yield\na,5,CR,14\n"):
        with pytest.raises(hf.InputError, match="uncertainty"):
            read(text)
    with pytest.raises(hf.InputError, match="uncertainty"):
        hf.load_signals(pd.DataFrame({heading: [5], "CR": [14]})).bind(BINS)


@pytest.mark.parametrize("heading", ["m_stau", "delta_m", "ctau", "state", "mass (GeV)"])
def test_other_headings_are_coordinates(heading):
    for text in (f"name,{heading},CR\na,5,14\n", f"name,channel,{heading},yield\na,CR,5,14\n"):
        signals = read(text)
        assert signals.labels == (heading,) and [point.values for point in signals] == [(5,)]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("name,SR bin 0,SR bin 1,CR\na,1,2,3\n", "looks like a bin of the channel 'SR'"),
        ("name,CR\na,30%\n", "percentage in the column 'CR'"),
        ("name,CR,xsec\na,3,30%\n", "percentage in the column 'xsec'"),
        ("name,channel,yield\na,CR,30%\n", "line 2, column 'yield'.*percentage"),
        ("name,channel,yield,spread\na,CR,14,5\n", "'spread' could be an uncertainty"),
        ("name,channel,yield,yield\na,CR,14,5\n", "repeats 'yield'"),
        ("name,channel,yield\na,other,3\na,CR,14\n", "'other' names no channel"),
        ("name,channel,bin,yield\na,SR,0.5,3\n", "not the index of a bin"),
        ("name,channel,bin,yield\na,SR,0,1\na,SR,1,2\nb,SR,0,1\n", r"'b' for 'SR\[1\]' is missing"),
        ("name,channel,bin,yield\nb,CR,0,1\na,SR,0,1\na,SR,1,2\n", r"'b' for 'SR\[0\]' is missing"),
        ("name,CR,a" + " " * 100_000 + "b\na,1,2\n", "names no channel"),
    ],
    ids=lambda text: text[:30],
)
def test_a_doubtful_table_is_refused(text, cause):
    with pytest.raises(hf.InputError, match=cause):
        read(text)


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("C1N2_m400_12p5", (400, 12.5)),
        ("m400_100", (400, 100)),
        ("c_-1", (-1,)),
        ("ctW_−0p5_ctZ_+2", (-0.5, 2)),
        ("c=-1_cneg2_minus3", (-1, -2, -3)),
        ("g_1e-3", (0.001,)),
        ("g1p5E-3_m1e3", (0.0015, 1000)),
        ("m1_400", (400,)),
        ("m1_400_m2_100", (400, 100)),
        ("m0_500_m12_300", (500, 300)),
        ("stop_400GeV_100", (400, 100)),
        ("ctW-1_2", ("ctW-1", 2)),
        ("stop_1TeV_100", ("1TeV", 100)),
    ],
)
def test_the_numbers_in_a_name(name, values):
    assert values_in(name) == values
    assert [point.values for point in read(f"name,CR\n{name},1\n")] == [values]


def test_a_generated_name_holds_no_value():
    assert [point.values for point in read("SR[0],SR[1]\n1,2\n3,4\n")] == [(), ()]


def test_cross_sections_follow_the_sign_and_leave_their_uncertainty_out():
    points = {"c_-1": YIELDS["m400_0"], "c_1": YIELDS["m400_0"]}
    table = stream("c,xsec,uncertainty\n-1,0.5,10%\n1,0.25,12%\n")
    result = hf.scan(background(), points, cross_sections=table)
    assert [row.cross_section for row in result] == [0.5, 0.25]


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ("name,xsec\nm50_100,5%\n", "percentage"),
        ("name,xsec\nm50_100,nan\n", "is nan"),
        ("name,xsec,cross_section\nm50_100,1,2\n", "two columns"),
        ({50: 1.0, 100: 2.0}, "do not line up"),
        (lambda: 1.0, "gives no cross section"),
    ],
)
def test_doubtful_cross_sections_are_refused_before_the_fits(given, cause):
    signals = hf.load_signals({"m50_100": {"CR": [1]}, "m5_100": {"CR": [1]}})
    with pytest.raises(hf.InputError, match=cause):
        CrossSections(stream(given) if isinstance(given, str) else given).check(signals)


@pytest.mark.parametrize(
    "options",
    [
        {"norm_uncertainty": np.array([0.1, 0.2])},
        {"norm_uncertainty": [0.1]},
        {"norm_uncertainty": "10%"},
        {"norm_uncertainty": math.nan},
        {"names": 3},
        {"values": 400},
        {"labels": 2},
        {"channels": 1},
        {"uncertainties": "large"},
    ],
    ids=str,
)
def test_wrong_arguments_of_load_signals_raise_our_error(options):
    with pytest.raises(hf.InputError):
        hf.load_signals(np.ones((2, 3)), **options)


def test_arrays_can_describe_the_points():
    described = {"names": np.array(["a", "b"]), "values": np.array([4, 5]), "labels": "mass"}
    signals = hf.load_signals(np.ones((2, 1)), channels="CR", **described).bind(BINS)
    assert signals.labels == ("mass",)
    assert [(point.name, point.values) for point in signals] == [("a", (4,)), ("b", (5,))]
