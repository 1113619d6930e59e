"""HistFactory XML, against rates and terms worked out by hand."""

import pickle

import numpy as np
import pyhf
import pytest
import uproot
from numpy.testing import assert_allclose

import histforge as hf
from histforge.formats.histograms import HistogramFiles
from histforge.spec import Gaussian, Poisson

MU = '<NormFactor Name="mu" Val="1" Low="0" High="5"/>'
HISTOGRAMS = {
    "data": [60, 120],
    "signal": [10, 5],
    "background": [50, 1000],
    "up": [60, 1100],
    "down": [20, 950],
    "relative": [0.1, 0],
    "three": [1, 2, 3],
    "negative": [-1, 2],
    "nan": [np.nan, 2],
    "folder/background": [5, 10],
    "folder/up": [7, 12],
    "folder/down": [4, 9],
}


@pytest.fixture(scope="module")
def root_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("histograms") / "all.root"
    with uproot.recreate(path) as file:
        for name, contents in HISTOGRAMS.items():
            file[name] = np.array(contents, float), np.arange(len(contents) + 1.0) ** 2
        file["grid"] = np.array([[1.0, 2, 3], [4, 5, 6]]), np.arange(3.0), np.arange(4.0)
        file["text"] = "no histogram"
    return path


@pytest.fixture
def write(tmp_path, root_file):
    def files(
        background="",
        *,
        signal=MU,
        channel='<Data HistoName="data"/>',
        where='HistoName="background"',
        measurement="",
        lumi='Lumi="1" LumiRelErr="0"',
        top="",
    ):
        (tmp_path / "channel.xml").write_text(
            f'<!DOCTYPE Channel SYSTEM "HistFactorySchema.dtd">\n'
            f'<Channel Name="SR" InputFile="{root_file}">{channel}\n'
            f'<Sample Name="signal" HistoName="signal">{signal}</Sample>\n'
            f'<Sample Name="background" {where}>{background}</Sample></Channel>'
        )
        (tmp_path / "top.xml").write_text(
            f"<Combination>{top}<Input>channel.xml</Input>\n"
            f'<Measurement Name="m" {lumi}><POI>mu</POI>{measurement}</Measurement></Combination>'
        )
        return tmp_path / "top.xml"

    return files


def rates(path, **values):
    model = hf.load(path).compile()
    return model.expected_data(model.vector(values).reshape(1, -1))[0, :2].numpy()


def parameters(spec):
    return {parameter.name: parameter for parameter in spec.parameters}


def test_lumi_scales_every_sample_whatever_it_says(write):
    path = write(
        where='HistoName="background" NormalizeByTheory="False"', lumi='Lumi="2" LumiRelErr=".1"'
    )
    assert_allclose(rates(path), [120, 2010])
    spec = hf.load(path).spec()
    assert spec.constraints == {"lumi": Gaussian(2, 0.2)}
    assert parameters(spec)["lumi"][1:] == (2, 0, 20, False)


def test_a_morphed_sample_is_floored_at_zero(write):
    path = write('<HistoSys Name="jes" HistoNameHigh="up" HistoNameLow="down"/>')
    assert_allclose(rates(path, jes=-2), [10, 905], atol=1e-9)


def test_stat_errors_are_poisson_and_fixed_below_five_percent(write):
    spec = hf.load(write('<StatError Activate="True"/>')).spec()
    assert_allclose(spec.constraints["staterror_SR[0]"], Poisson(50, 50))
    first, second = (parameters(spec)[f"staterror_SR[{index}]"] for index in (0, 1))
    assert (first.fixed, second.fixed) == (False, True)
    assert_allclose((first.low, first.high), (0, 1 + 5 / 50**0.5))


def test_stat_errors_add_in_quadrature_over_their_samples(write):
    config = (
        '<Data HistoName="data"/><StatErrorConfig ConstraintType="Gaussian" RelErrorThreshold="0"/>'
    )
    path = write(
        '<StatError Activate="True" HistoName="relative"/>',
        signal=MU + '<StatError Activate="True"/>',
        channel=config,
    )
    terms = hf.load(path).spec().constraints
    assert_allclose([term.sigma for term in terms.values()], [35**0.5 / 60, 5**0.5 / 1005])


def test_a_shapesys_is_gaussian_and_has_no_term_without_uncertainty(write):
    spec = hf.load(write('<ShapeSys Name="fake" HistoName="relative"/>')).spec()
    assert spec.constraints == {"fake[0]": Gaussian(1, 0.1)}
    assert parameters(spec)["fake[1]"].fixed


def test_a_shapefactor_takes_its_start_from_a_histogram(write):
    path = write('<ShapeFactor Name="free" HistoName="folder/up" Const="True"/>')
    assert_allclose(rates(path), [360, 12005])
    assert parameters(hf.load(path).spec())["free[1]"][1:] == (12, 0, 1000, True)


def test_modifiers_inherit_the_path_of_their_sample(write):
    path = write(
        '<HistoSys Name="jes" HistoNameHigh="up" HistoNameLow="down"/>',
        where='HistoName="background" HistoPath="folder/"',
    )
    assert_allclose(rates(path, jes=1), [17, 17])


@pytest.mark.parametrize("value", [0.2, 0.9, 1.1, 1.6])
@pytest.mark.parametrize("kind", ["LogNormal", "Gamma"])
def test_a_constraint_term_transforms_the_parameter(write, kind, value):
    path = write(
        '<OverallSys Name="xs" Low="0.7" High="1.1"/>',
        measurement=f'<ConstraintTerm Type="{kind}" RelativeUncertainty=".25">xs</ConstraintTerm>',
    )
    given = {"beta_xs": value} if kind == "Gamma" else {"xs": np.log(value) / np.log(1.25)}
    code4 = pyhf.interpolators.code4([[[[0.7], [1.0], [1.1]]]], subscribe=False)
    factor = code4(np.array([[(value - 1) / 0.25]])).item()
    assert_allclose(rates(path, mu=0, **given), [50 * factor, 1000 * factor], rtol=1e-12)
    (term,) = hf.load(path).spec().constraints.values()
    assert term == (Poisson(16, 16) if kind == "Gamma" else Gaussian(0, 1))


def test_uniform_widens_and_no_constraint_drops(write):
    path = write(
        '<OverallSys Name="a" Low="0.7" High="1.1"/><OverallSys Name="b" Low="0.7" High="1.1"/>',
        measurement='<ConstraintTerm Type="Uniform" RelativeUncertainty="1">a</ConstraintTerm>'
        '<ConstraintTerm Type="NoConstraint">b</ConstraintTerm>',
    )
    assert hf.load(path).spec().constraints == {"a": Gaussian(0, 100)}


def test_a_function_is_a_factor(write):
    path = write(
        signal='<NormFactor Name="f" Val="1" Low="0" High="2"/>',
        top='<Function Name="g" Expression="mu*mu" Dependents="mu[1,0,9]"/>'
        '<Function Name="f" Expression="g + 2*@1" Dependents="g, k[0.5]"/>',
    )
    assert_allclose(rates(path, mu=3), [150, 1050])
    assert parameters(hf.load(path).spec())["k"].fixed


def test_settings_use_the_names_of_root(write):
    path = write(
        '<OverallSys Name="mu" Low="0.7" High="1.1"/><StatError Activate="True"/>',
        measurement='<ParamSetting Const="True" Val="1">alpha_mu\n'
        "gamma_stat_SR_bin_0</ParamSetting>"
        '<ParamSetting Val="0.5">nom_alpha_mu</ParamSetting>',
    )
    spec = hf.load(path).spec()
    assert_allclose(rates(path), [65, 1105])
    assert [p.name for p in spec.parameters if not p.fixed] == ["mu"]
    assert spec.constraints["alpha_mu"] == Gaussian(0.5, 1)


def test_a_channel_without_data_observes_what_it_expects(write):
    with pytest.warns(hf.HistforgeWarning, match="no <Data>"):
        spec = hf.load(write(channel="", lumi='Lumi="2" LumiRelErr="0"')).spec()
    assert spec.channels[0].observed == (120, 2010)


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ({"measurement": '<ParamSetting Const="True">alpha_x</ParamSetting>'}, "no effect"),
        ({"measurement": '<ConstraintTerm Type="Uniform">x</ConstraintTerm>'}, "no effect"),
        ({"signal": MU.replace("/>", ' Const="True"/>')}, "Const has no effect"),
        ({"background": MU.replace('"5"', '"9"')}, "keeps its first range"),
    ],
)
def test_what_has_no_effect_is_reported(write, parts, message):
    with pytest.warns(hf.HistforgeWarning, match=message):
        hf.load(write(**parts))


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ({"background": '<HistoFactor Name="x"/>'}, "line 4, <HistoFactor>: is not supported"),
        ({"background": '<OverallSys Name="x" Low="1" high="1"/>'}, "Did you mean 'High'"),
        ({"background": '<OverallSys Name="x" Low="0,9" High="1"/>'}, "Low is '0,9'"),
        ({"background": '<OverallSys Name="x" Low="-1" High="1"/>'}, "the factor -1"),
        ({"background": '<StatError Activate="yes"/>'}, "Activate='yes'"),
        (
            {"background": '<ShapeSys Name="x" HistoName="three"/>'},
            "3 bins where its channel has 2",
        ),
        ({"background": '<ShapeSys Name="x" HistoName="up" ConstraintType="LogN"/>'}, "LogN"),
        ({"where": 'HistoName="backgrund"'}, "Did you mean 'background'"),
        ({"where": 'HistoName="text"'}, "is a TObjString"),
        ({"where": 'HistoName="nan"'}, "not finite"),
        ({"where": 'HistoName="up" InputFile="absent.root"'}, "no such ROOT file"),
        ({"where": 'HistoName="up" InputFile="channel.xml"'}, "cannot be read"),
        ({"channel": '<Data HistoName="negative"/>'}, "the count -1"),
        ({"signal": MU + MU}, "appears twice"),
        ({"signal": MU.replace('Val="1"', 'Val="7"')}, "outside its range"),
        ({"signal": "<"}, "not valid XML"),
        ({"signal": "&other;"}, "entity 'other'"),
        ({"top": "<Input>absent.xml</Input>"}, "--basedir"),
        ({"top": '<Function Name="f" Expression="exit(a)" Dependents="a[1]"/>'}, "unknown func"),
        ({"top": '<Function Name="f" Expression="a*b" Dependents="a[1]"/>'}, "'b' is not among"),
        ({"lumi": 'Lumi="0" LumiRelErr="0"'}, "positive Lumi"),
    ],
)
def test_faults_are_refused_with_their_cause(write, parts, message):
    with pytest.raises(hf.InputError, match=message):
        hf.load(write(**parts))


def test_entity_declarations_and_channel_files_are_refused(write):
    path = write()
    with pytest.raises(hf.InputError, match="top-level file"):
        hf.load(path.with_name("channel.xml"))
    path.write_text('<!DOCTYPE Combination [<!ENTITY a "b">]>' + path.read_text())
    with pytest.raises(hf.InputError, match="entity 'a'"):
        hf.load(path)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_saved_on_windows(write, encoding):
    path = write()
    clean = hf.load(path).spec()
    for file in (path, path.with_name("channel.xml")):
        file.write_bytes(file.read_text().replace("\n", "\r\n").encode(encoding))
    assert hf.load(path).spec() == clean


def test_two_possible_base_folders_are_refused(write, tmp_path, monkeypatch):
    path = write()
    (tmp_path / "other").mkdir()
    (tmp_path / "other" / "channel.xml").write_text("<Channel/>")
    monkeypatch.chdir(tmp_path / "other")
    with pytest.raises(hf.InputError, match="could be"):
        hf.load(path)
    assert hf.load(path, basedir=tmp_path).measurements == ("m",)


def test_patches_apply_to_the_json_form_and_workspaces_pickle(write):
    workspace = pickle.loads(pickle.dumps(hf.load(write())))
    patched = workspace.patch([{"op": "replace", "path": "/observations/0/data/0", "value": 7}])
    assert patched.spec().channels[0].observed == (7, 120)


def test_the_first_axis_runs_fastest(root_file):
    with HistogramFiles() as files:
        assert files.read(root_file, "grid")[0].tolist() == [1, 4, 2, 5, 3, 6]
        assert files.contains(root_file, "/folder//up")


def test_no_constraint_with_an_uncertainty_drops_nothing(write):
    path = write(
        '<OverallSys Name="a" Low="0.7" High="1.1"/>',
        measurement='<ConstraintTerm Type="NoConstraint" RelativeUncertainty="1">a'
        "</ConstraintTerm>",
    )
    with pytest.warns(hf.HistforgeWarning, match="drops nothing"):
        assert hf.load(path).spec().constraints == {"a": Gaussian(0, 1)}


def test_an_integer_quotient_is_refused(write):
    with pytest.raises(hf.InputError, match=r"<Function>.*1/2 is 0 in ROOT"):
        hf.load(write(top='<Function Name="f" Expression="1/2*k" Dependents="k[1,0,2]"/>'))
