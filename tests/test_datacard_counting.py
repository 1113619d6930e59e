"""The grammar of datacards, and their likelihood against closed forms."""

import gzip
import io
import math
import pickle

import pytest
from pytest import approx
from scipy import optimize, stats

import histforge as hf
from histforge.spec import Gaussian, Poisson
from tests.datacards import COUNTING, load, log_normal, parameters, rates

CARD = (
    "imax 2\njmax 2\nkmax 2\n" + COUNTING + "lumi lnN 1.1 1.1 1.1 - 1.1\nnorm lnN - - - 0.8/1.3 -\n"
)


@pytest.mark.parametrize("theta", [-2.0, -0.5, -0.2, 0.0, 0.3, 0.7])
def test_log_normals(theta, device):
    lumi, norm = 1.1**0.4, log_normal(theta, 0.8, 1.3)
    expected = [(2 * 3 + 10) * lumi, (2 * 1 + 8) * lumi + 20 * norm]
    assert rates(load(CARD), device, r=2, lumi=0.4, norm=theta) == approx(expected)


def test_ranges_and_constraints():
    workspace = load(
        COUNTING + "n lnN - 1.2 - - -\nu lnU - - - 2 -\ng gmN 16 - - - - 0.5\n"
        "p param 1.5 0.1\np rateParam a bkg 1 [0,9]\n"
        "q param 1 -0.1/+0.2 [0,3]\nq rateParam b top 1\n"
        "free rateParam b bkg 2\nbounded rateParam a sig 1 [0, 5]\nfree flatParam\n"
    )
    assert {name: each[1:4] for name, each in parameters(workspace).items()} == {
        "r": (1, 0, 20),
        "n": (0, -7, 7),
        "u": (0, -1, 1),
        "g": (17, 0, math.inf),
        "p": (1.5, 1.1, 1.9),
        "q": (1, 0, 3),
        "free": (2, -math.inf, math.inf),
        "bounded": (1, 0, 5),
    }
    assert workspace.spec().constraints == {
        "n": Gaussian(0, 1),
        "g": Poisson(16, 1),
        "p": Gaussian(1.5, 0.1),
        "q": Gaussian(1, 0.2, sigma_below=0.1),
    }


def test_sideband_significance_is_that_of_li_and_ma(device):
    on, off, weight = 9, 6, 0.4
    card = (
        f"observation {on}\nbin x x\nprocess s b\nprocess 0 1\nrate 1 2.4\nn gmN {off} - {weight}"
    )
    share = (on + off) / (1 + weight)
    z = math.sqrt(2 * (on * math.log(on / (weight * share)) + off * math.log(off / share)))
    assert hf.discovery(load(card).compile(device=device)).z == approx(z, rel=1e-6)


def test_an_empty_sideband_keeps_its_process():
    card = "observation 2\nbin x x x\nprocess s b c\nprocess 0 1 2\nrate 1 1 0\nn gmN 0 - - 0.3"
    assert rates(load(card), n=2) == approx([2.6])


@pytest.mark.parametrize("count", [4, 16])
def test_two_piece_constraint(count):
    card = f"observation {count}\nbin x x\nprocess s b\nprocess 0 1\nrate 1 10\n"
    model = load(card + "k rateParam x b 1\nk param 1 -0.1/+0.3").compile()

    def nll(k):
        return -stats.poisson.logpmf(count, 10 * k) + ((k - 1) / (0.1 if k < 1 else 0.3)) ** 2 / 2

    best = optimize.minimize_scalar(nll, bounds=(0.6, 2.2), method="bounded").x
    assert hf.fit(model, fixed={"r": 0}).values["k"] == approx(best, abs=1e-4)


def test_formulas_nest_and_take_every_kind_of_argument(device):
    card = COUNTING + (
        "outer rateParam a bkg (@0 * TMath::Exp(@1)) inner, lumi\n"
        "inner rateParam b t* sqrt(x[0])*c^2/MH+r k,c,MH,r\n"
        "k extArg 4 [0,10]\nc extArg 3 [const]\nlumi lnN - - 1.1 - -\n"
    )
    workspace = load(card, mass=2)
    inner = math.sqrt(9) * 3**2 / 2 + 0.5
    expected = [1.5 + 10 * inner * math.exp(0.2), 0.5 * 1.1**0.2 + 20 + 8 * inner]
    assert rates(workspace, device, k=9, r=0.5, lumi=0.2) == approx(expected)
    assert parameters(workspace)["c"].fixed


def test_the_first_rate_param_wins_and_globs_select():
    workspace = load(COUNTING + "k rateParam * b* 2 [0,4]\nk rateParam b top 3 [0,9]")
    assert parameters(workspace)["k"][1:4] == (2, 0, 4)
    assert rates(workspace) == approx([3 + 20, 1 + 56])


def test_lines_and_processes_without_effect_leave_no_parameter():
    card = COUNTING.replace("20   8", "20   0") + "one lnN 1 1.0 0 - --\ntop lnU - - - - 2\n"
    workspace = load("kmax 2\n" + card + "all group = one top")
    assert list(parameters(workspace)) == ["r"]
    assert [sample.name for sample in workspace.spec().channels[1].samples] == ["sig", "bkg"]


def test_old_cards():
    card = "A title\ndate 2011\nObservation 5 7\nbin 1 1 2 2\nprocess 0 1 0 1\nprocess S B S B\n"
    workspace = load(card + "rate 1 4 2 6\n1 lnN 1 1.5 1 1 50% on B in the first bin")
    assert [channel.observed for channel in workspace.spec().channels] == [(5,), (7,)]
    assert rates(workspace, theta1=1) == approx([7, 8])


def test_observations_follow_their_own_bin_line():
    card = COUNTING.replace("a    b\nobservation  12   30", "b a\nobservation 30 12")
    assert {c.name: c.observed for c in load(card).spec().channels} == {"a": (12,), "b": (30,)}


@pytest.mark.parametrize(
    "saved",
    [
        CARD.replace("\n", "\r\n").encode("utf-8-sig"),
        CARD.replace("\n", "\r").encode(),
        CARD.replace(" ", "\t").rstrip().encode(),
        CARD.replace(" ", "\N{NO-BREAK SPACE} ").encode(),
        CARD.replace("\n", "  # rate of μ\n\n  -----\n====\n   ").encode(),
        gzip.compress(CARD.encode()),
    ],
)
def test_cards_as_people_save_them(saved):
    assert hf.load_datacards(io.BytesIO(saved)).spec() == load(CARD).spec()


def test_load_tells_the_format_and_the_workspace_pickles():
    workspace = pickle.loads(pickle.dumps(hf.load(io.StringIO(CARD))))
    assert workspace.format == "datacard"
    assert workspace.spec() == load(CARD).spec()


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("x lnn 1.1 - - - -", "Did you mean 'lnN'"),
        ("x lnN 1.1 - -", "3 entries for the 5 columns"),
        ("x lnN 1,1 - - - -", "'1,1', which is not a number"),
        ("x lnN nan - - - -", "not a number"),
        ("x lnN -0.1 - - - -", "not positive"),
        ("x lnN 0/1.1 - - - -", "not positive"),
        ("x shape 1/2 - - - -", "cannot take the pair"),
        ("x gmN 2.5 - 4 - - -", "count of events"),
        ("x gmN 20 - 4 - - -", "N times the weight is 80"),
        ("r lnN 1.1 - - - -", "signal strength"),
        ("x", "has no type"),
        ("x\0 lnN 1.1 - - - -", "invisible character"),
        ("shapes * * FAKE", "below the rate line"),
        ("x discrete", "discrete, a choice among parametric functions, is not supported"),
        ("x constr @0-@1 a,b 1", "not supported"),
        ("x gmM - 0.1 - - -", "not supported"),
        ("x trG - 0.1 - - -", "not supported"),
        ("x unif -1 1 - 0.1 - - -", "not supported"),
        ("x param 1", "MEAN SIGMA"),
        ("x param 1 0", "not positive"),
        ("x param 1 0.1/0.2", "-BELOW/+ABOVE"),
        ("x extArg 1 [2,1]", "is empty"),
        ("x extArg 1 [2", "not a range"),
        ("x extArg file.root:w", "RooWorkspace"),
        ("x rateParam a bkg file.root:w", "RooWorkspace"),
        ("x rateParam a bgk 1", "Did you mean 'bkg'"),
        ("x rateParam c* bkg 1", "no channel matches"),
        ("x rateParam a bkg @0*@1 r", "'@1', which is not an argument"),
        ("x rateParam a bkg @0 y", "'y' is not a parameter"),
        ("x rateParam a bkg @0 MH", "--mass"),
        ("x rateParam a bkg @0 x", "depend on each other"),
        ("x rateParam a bkg open(@0) r", "unknown function"),
        ("g group x", "= MEMBERS"),
        ("g group += r", "not defined yet"),
        ("g group = x", "'x' is not a parameter"),
        ("c autoMCStats 0", "no channel matches"),
        ("a autoMCStats 0 0 3", "mode 1 or 2"),
    ],
)
def test_a_faulty_statement_is_refused_with_its_line(line, words):
    with pytest.raises(hf.InputError) as caught:
        load(COUNTING + line)
    (problem,) = caught.value.problems
    assert problem.pointer == "line 7"
    assert words in str(problem)


@pytest.mark.parametrize(
    ("lines", "words"),
    [
        ("x lnN 1.1 - - - -\nx shape - 1 - - -", "both an lnN and a shape"),
        ("x lnN 1.1 - - - -\nx lnU - 2 - - -", "another constraint as the lnN on line 7"),
        ("x lnN 1.1 - - - -\nx rateParam a bkg 1", "already the lnN on line 7"),
        ("x param 1 0.1\nx param 1 0.2", "another constraint"),
        ("x gmN 10 - 1 - - -\ny gmN 5 - 2 - - -", "more than one gmN"),
        ("g group = r\ng group = r", "already defined"),
    ],
)
def test_lines_that_contradict_each_other(lines, words):
    with pytest.raises(hf.InputError, match=f"line 8: .*{words}"):
        load(COUNTING + lines)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("imax 2", "imax 3", "line 1: imax is '3', but the number of channels is 2"),
        ("jmax 2", "jmax two", "line 2: jmax is 'two'"),
        ("kmax 2", "kmax 1", "line 3: kmax is '1', but the number of nuisance lines is 2"),
        ("kmax 2", "x lnN 1.1 - - - -", "line 3: this lnN line is above the rate line"),
        ("kmax 2", "x shape 1 - - - -", "line 3: this shape line is above the rate line"),
        ("kmax 2", "shape * * f.root $PROCESS", "line 3: 'shape' is not a keyword"),
        ("kmax 2", "shapes * *", "line 3: the shapes line is incomplete"),
        ("kmax 2", "shapes * a FAKE", "no shapes line covers process 'sig' in channel 'b'"),
        ("12   30", "12", "line 5: this line has 1 entries for the 2 channels"),
        ("12   30", "12 -3", "line 5: an observation is negative"),
        ("a    b\nobs", "a    c\nobs", "line 6: the channel 'b' is not on line 4"),
        ("bkg  top", "bkg  bkg", "line 7: process 'bkg' in channel 'b' has 2 columns"),
        ("0    1    2", "3    1    2", "line 8: 'sig' is a signal in one channel"),
        ("0    1    2", "0    1    x", "line 8: neither process line has whole numbers"),
        ("process      0", "#", "line 9: the rate line needs"),
        ("20   8", "20", "line 9: this line has 4 entries for the 5 columns"),
        ("20   8", "20   -1", "line 9: the rate of process 'top' in channel 'b' is -1"),
        ("1    20   8", "0 0 0", "line 9: every rate in channel 'b' is 0"),
        (CARD[CARD.index("rate") :], "", "no rate line"),
    ],
)
def test_a_faulty_header(old, new, message):
    with pytest.raises(hf.InputError, match=message):
        load(CARD.replace(old, new))


def test_every_faulty_line_is_reported():
    with pytest.raises(hf.InputError) as caught:
        load(COUNTING + "x lnN 1.1\ngood lnN 1.1 - - - -\ny discrete")
    assert [problem.pointer for problem in caught.value.problems] == ["line 7", "line 9"]


def test_other_encodings_are_named():
    with pytest.raises(hf.InputError, match="line 7: this is not UTF-8"):
        hf.load(io.BytesIO((COUNTING + "# ±5%").encode("latin-1")))


@pytest.mark.parametrize(
    ("lines", "words"),
    [
        ("x lnN 1.1 - - - - 1.2", "only the first 5 have a column"),
        ("x shape 1 - - - -", "does nothing to a counting channel"),
        ("x param 0 1", "acts on no process"),
        ("x flatParam", "acts on no process"),
        ("x[nofloat] lnN 1.1 - - - -", "not applied"),
        ("x rateParam a top 1", "scales nothing"),
        ("x rateParam a bkg 7 [0,5]", "starts at the edge"),
        ("x rateParam a bkg 1\nx rateParam * bkg 1", "does so twice"),
        ("x rateParam a bkg 1\nx rateParam b bkg 2*@0 r", "formula is not used"),
        ("a autoMCStats 0", "no bin errors"),
    ],
)
def test_a_doubtful_line_is_not_passed_over_in_silence(lines, words):
    with pytest.warns(hf.HistforgeWarning, match=f"line [78]: .*{words}"):
        load(COUNTING + lines)


def test_an_integer_quotient_is_refused():
    with pytest.raises(hf.InputError, match=r"line 8: .*1/2 is 0 in ROOT"):
        load(COUNTING + "t extArg 0.8 [const]\nk rateParam a bkg 1+1/2*@0 t")


@pytest.mark.parametrize("ending", ["\r", "\r\n"])
def test_a_card_is_told_by_its_content_with_any_line_ending(ending):
    text = f"Title{' ' * 3000}of the card\n{CARD}".replace("\n", ending)
    assert hf.load(io.BytesIO(text.encode())).spec() == load(CARD).spec()
