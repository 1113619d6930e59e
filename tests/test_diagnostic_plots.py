"""The drawings, the report and the commands of intervals and diagnostics."""

import base64
import json
from html.parser import HTMLParser
from xml.etree import ElementTree

import numpy as np
import pytest
from matplotlib import pyplot
from matplotlib.figure import Figure

import histforge as hf
from histforge.inference.yields import ChannelYields, Yield
from tests.workspaces import modifier, normsys, sample, workspace

MARKUP = r"<script>alert(1)</script> $\nosuch{$ & -->"
POI = "_mu$^$<b>"


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    pyplot.close("all")


def document(name="jes", poi="mu"):
    background = sample(f"_{name}", [50, 60], normsys(name, 0.9, 1.1))
    signal = sample("signal", [20, 5], modifier(poi, "normfactor"))
    control = sample(f"_{name}", [200], normsys(name, 0.9, 1.1), modifier("mc", "staterror", [9]))
    return workspace({name: ([80, 62], [signal, background]), "CR": ([210], [control])}, poi=poi)


@pytest.fixture(scope="module")
def model():
    return hf.load(document(MARKUP, POI)).compile()


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.sources, self.text = set(), [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.sources += [value for key, value in attributes if key in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def test_curves_show_the_results_numbers(model):
    ax, curve = Figure().add_subplot(), hf.cls_curve(model, points=5)
    assert hf.plot.cls_curve(curve, ax, components=True, log=True) is ax
    assert ax.lines[0].get_ydata() == pytest.approx(curve.observed)
    scan = hf.likelihood_scan(model, [POI, MARKUP], points=7)
    ax = hf.plot.likelihood_scan(scan, Figure().add_subplot(), levels=[0.9], label=MARKUP)
    assert ax.lines[1].get_xydata() == pytest.approx(scan.contours(0.9)[0])
    ax.figure.draw_without_rendering()
    assert not pyplot.get_fignums()


def test_rows_show_the_results_numbers(model):
    ranking = hf.ranking(model)
    ax = hf.plot.ranking(ranking)
    up = [bar.get_width() for bar in ax.containers[0]]
    assert up == pytest.approx([impact.postfit[1] for impact in ranking.impacts])
    pulls = hf.pulls(model)
    ax = hf.plot.pulls(pulls, Figure().add_subplot(), most=1)
    assert ax.containers[0][0].get_xdata() == pytest.approx([pulls[pulls.largest()[0]].pull])
    matrix = hf.correlations(model)
    image = hf.plot.correlations(matrix).images[0]
    assert np.asarray(image.get_array()) == pytest.approx(100 * matrix.matrix)


def test_stack_adds_up_to_the_total(model):
    result = hf.yields(model)
    ax, ratio = hf.plot.yields(result, MARKUP, Figure().add_subplot(), edges=[0, 10, 30])
    channel = result[MARKUP]
    assert ax.patches[1].get_data().values == pytest.approx(channel.total.bins)
    expected = np.column_stack([[5, 20], channel.data / channel.total.bins])
    assert ratio.containers[0][0].get_xydata() == pytest.approx(expected)
    assert len(ax.get_legend().get_texts()) == 4
    with pytest.raises(hf.InputError, match="3 rising"):
        hf.plot.yields(result, MARKUP, edges=[0, 1])


def test_report_keeps_markup_as_text(model, tmp_path):
    html = hf.report(model, tmp_path / "page.html", title=MARKUP, toys=20)
    assert (tmp_path / "page.html").read_text(encoding="utf-8") == html
    page = Page(html)
    assert page.tags.isdisjoint({"script", "b", "link", "iframe"})
    assert page.text.count(MARKUP) > 10 and POI in page.text
    images = [source for source in page.sources if not source.startswith("#")]
    assert len(images) == 11
    for source in images:
        drawing = ElementTree.fromstring(base64.b64decode(source.split("base64,")[1]))
        assert not any(element.tag.endswith("script") for element in drawing.iter())
    assert not pyplot.get_fignums()


def test_report_of_a_background_alone(command, save, tmp_path):
    path = save(workspace({"SR": ([3], [sample("background", [2])])}))
    assert command("report", path, "-o", tmp_path / "page.html").exit_code == 0
    text = Page((tmp_path / "page.html").read_text(encoding="utf-8")).text
    assert "workspace.json" in text and "no interval, limit or ranking" in text


def test_report_shows_a_failed_section():
    signal = sample("signal", [5], modifier("mu", "normfactor"))
    model = hf.load(workspace({"SR": ([4], [signal, sample("background", [-1])])})).compile()
    with pytest.warns(hf.HistforgeWarning, match="Limit and significance"):
        assert "FAILED: The fit at mu = 0" in hf.report(model)


@pytest.mark.parametrize(
    ("arguments", "call"),
    [
        ("interval -P mu -P mc --cl 0.9", lambda m: hf.interval(m, ["mu", "mc"], 0.9)),
        ("interval --bound mu=0:1.5", lambda m: hf.interval(m, bounds={"mu": (0, 1.5)})),
        ("two-sided --at mu=0 --at jes=1", lambda m: hf.two_sided_test(m, {"mu": 0, "jes": 1})),
        ("two-sided --test-poi 0", lambda m: hf.two_sided_test(m, 0)),
        (
            "likelihood-scan --range mu=0:2 --points 3 --freeze constrained --plot",
            lambda m: hf.likelihood_scan(m, values={"mu": [0, 1, 2]}, freeze=["jes", "mc"]),
        ),
        ("cls-curve --values 1,2 --plot", lambda m: hf.cls_curve(m, [1, 2])),
        ("pulls --fix mu=0 --plot", lambda m: hf.pulls(m.with_parameters({"mu": 0}))),
        ("correlations --plot", hf.correlations),
        ("yields --prefit --by-bin --plot", lambda m: hf.yields(m, "prefit")),
        (
            "ranking --asimov 2 --prefit --plot",
            lambda m: hf.ranking(m.with_data(hf.asimov_data(m, 2, expected="prefit")), prefit=True),
        ),
        ("breakdown --group all=jes,mc --plot", lambda m: hf.breakdown(m, {"all": "constrained"})),
        ("gof --ntoys 30 --seed 2 --plot", lambda m: hf.goodness_of_fit(m, toys=30, seed=2)),
    ],
)
def test_commands_print_what_the_calls_return(arguments, call, command, save, tmp_path):
    name, *options = arguments.split()
    picture = [tmp_path / "picture.svg"] * arguments.endswith("--plot")
    result = command(name, save(document()), *options, *picture)
    assert json.loads(result.stdout) == call(hf.load(document()).compile()).to_dict()
    assert all(path.read_text(encoding="utf-8").startswith("<?xml") for path in picture)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("pulls --plot pulls.doc", "end it in"),
        ("pulls --plot absent/pulls.pdf", "folder does not exist"),
        ("likelihood-scan --range 0:2", "NAME=LOW:HIGH"),
        ("two-sided --at mu", "NAME=VALUE"),
        ("yields --channel cr", "Did you mean 'CR'"),
        ("report -o INPUT", "one of the inputs"),
    ],
)
def test_commands_refuse_bad_options(arguments, message, command, save):
    path = save(document())
    name, *options = (path if word == "INPUT" else word for word in arguments.split())
    result = command(name, path, *options)
    assert result.exit_code and message in result.stderr


@pytest.mark.parametrize("name", ["pulls", "ranking", "yields", "channels", "cls_curve", "belt"])
def test_a_plot_of_a_model_names_the_call_that_is_missing(name, model):
    with pytest.raises(hf.InputError, match=r"cannot draw the type BinnedModel.*\(model\)"):
        getattr(hf.plot, name)(model)


def test_shifts_from_mc_statistics_are_shared_out_among_the_processes():
    names = ("top", "W", "top (MC statistics)", "MC statistics")
    parts = zip(names, ([30.0, 8], [10.0, 2], [0.0, -2], [-4.0, 0]), strict=True)
    samples = {name: Yield(np.array(bins), np.ones(2), sum(bins), 1) for name, bins in parts}
    total = Yield(np.array([36.0, 8]), np.ones(2), 44, 1)
    channels = {"SR": ChannelYields(np.array([35.0, 7]), total, samples)}
    ax, _ = hf.plot.yields(hf.YieldTable(stage="postfit", channels=channels, samples=names))
    drawn = {patch.get_label(): patch.get_data() for patch in ax.patches}
    assert not any("MC" in name for name in drawn)
    assert drawn["W"].values == pytest.approx([9, 2])
    assert drawn["top"].values == pytest.approx(total.bins)
