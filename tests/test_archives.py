import gzip
import importlib
import io
import json
import mimetypes
import tarfile
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

import histforge as hf
from histforge.workspace import packed
from tests.scanned import YIELDS, assert_same, background, patch, patchset

DOI = "10.17182/hepdata.1.v1/r3"
ONE = {"top/bkg.json": background(), "top/sig.json": patchset(background()), "top/README": "x"}
ONE["__MACOSX/top/._bkg.json"] = "litter"


def pack(files, kind="tar"):
    stream = io.BytesIO()
    if kind == "zip":
        with zipfile.ZipFile(stream, "w") as archive:
            for name, value in files.items():
                archive.writestr(name, json.dumps(value))
        return stream.getvalue()
    with tarfile.open(fileobj=stream, mode="w:gz") as archive:
        for name, value in files.items():
            info, content = tarfile.TarInfo(name), json.dumps(value).encode()
            if isinstance(value, tuple):
                info.type, info.linkname, content = tarfile.SYMTYPE, value[0], b""
            info.size = len(content)
            archive.addfile(info, io.BytesIO(content))
    return stream.getvalue()


@pytest.fixture
def archive(tmp_path):
    def write(files, kind="tar"):
        (tmp_path / "archive").write_bytes(pack(files, kind))
        return tmp_path / "archive"

    return write


def quality(accept, mimetype):
    """Return the weight that an Accept header gives a type; its most specific entry counts."""
    entries = (entry.strip().partition(";q=") for entry in accept.split(","))
    weights = {name: float(weight or 1) for name, _, weight in entries}
    names = (mimetype, mimetype.split("/")[0] + "/*", "*/*")
    return next((weights[name] for name in names if name in weights), 0)


@pytest.fixture
def hepdata(monkeypatch, tmp_path):
    """A resolver that redirects to a landing page, which negotiates as HEPData's does.

    The page sends its file if the type guessed from the file's name has the weight 1, else JSON-LD
    if that has, else HTML if that is accepted at all, and else 406. A record's page has no file.
    """

    def answer(path, accept):
        if path == f"/{DOI}":
            return 302, b""
        if server.troubles:
            return server.troubles.pop(0), b'{"message": "Try again"}'
        if path not in ("/landing", "/record"):
            return 404, b"<html></html>"
        mimetype = mimetypes.guess_type(server.filename)[0] or "text/plain"
        if path == "/landing" and quality(accept, mimetype) >= 1:
            return 200, server.content
        if quality(accept, "application/ld+json") >= 1:
            return 200, b'{"@context": "http://schema.org", "@type": "Dataset"}'
        if path == "/record" or quality(accept, "text/html"):
            return 200, b"<html></html>"
        return 406, json.dumps({"msg": "Not acceptable", "file_mimetype": mimetype}).encode()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            server.requests.append(self.path)
            status, body = answer(self.path, self.headers["Accept"])
            self.send_response(status)
            self.send_header("Location", "/landing")
            self.send_header("Content-Length", str(len(body) + server.missing * (status == 200)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    module = importlib.import_module("histforge.workspace.download")
    monkeypatch.setattr(module, "_BACKOFF_SECONDS", 0)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.content = [], pack(ONE)
        server.filename, server.troubles, server.missing = "likelihoods.tar.gz", [], 0
        server.url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setenv("HISTFORGE_DOI_RESOLVER", server.url)
        monkeypatch.setenv("HISTFORGE_CACHE", str(tmp_path / "cache"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("kind", ["tar", "zip"])
def test_a_doi_is_downloaded_once_and_scanned_in_every_form(hepdata, tmp_path, command, kind):
    hepdata.filename = f"likelihoods.{kind}"
    hepdata.content, wanted = pack(ONE, kind), hf.scan(background(), YIELDS)
    folder = command("download", DOI, tmp_path / "out").stdout.strip()
    assert sorted(p.name for p in (tmp_path / "out").iterdir()) == [
        "README",
        "bkg.json",
        "sig.json",
    ]
    (tmp_path / "local").write_bytes(hepdata.content)
    for source in (DOI, f"doi:{DOI}", folder, hf.download(DOI), tmp_path / "local"):
        assert_same(hf.scan(source), wanted)
    assert_same(hf.scan(DOI, YIELDS), wanted)
    assert hepdata.requests == [f"/{DOI}", "/landing"]


def test_refreshing_replaces_the_cache_but_not_edited_files(hepdata, tmp_path):
    hf.download(DOI, tmp_path / "out")
    hepdata.content = pack({"bkg.json": background((1, 2))})
    assert [path.name for path in hf.download(DOI, refresh=True).iterdir()] == ["bkg.json"]
    with pytest.raises(hf.InputError, match="exists with other content"):
        hf.download(DOI, tmp_path / "out")
    assert json.loads((tmp_path / "out/bkg.json").read_text()) == background()
    hf.download(DOI, tmp_path / "out", overwrite=True)
    assert json.loads((tmp_path / "out/bkg.json").read_text()) == background((1, 2))


def test_a_failed_download_is_explained_and_not_cached(hepdata, tmp_path):
    hepdata.content = pack(ONE)[:-30]
    for path, cause in (("record", "web page"), ("absent", "404"), ("landing", "cannot be read")):
        with pytest.raises(hf.InputError, match=cause):
            hf.download(f"{hepdata.url}/{path}")
    assert not list((tmp_path / "cache").iterdir())


@pytest.mark.parametrize("filename", ["bkg.json", "bkg.json.gz", "bkg.hs3"])
def test_a_bare_workspace_is_downloaded(hepdata, tmp_path, filename):
    workspace = hf.load(background()).patch(patch(YIELDS["m300_0"]))
    document = (hf.convert(workspace, "hs3") if "hs3" in filename else workspace).to_dict()
    text = json.dumps(document).encode()
    hepdata.filename = filename
    hepdata.content = gzip.compress(text) if filename.endswith(".gz") else text
    assert (hf.download(DOI, tmp_path / "out") / "workspace.json").read_bytes() == text
    (region,) = hf.open_archive(DOI)
    assert region.workspace.to_dict() == document


@pytest.mark.parametrize(
    ("content", "missing", "cause"),
    [
        (json.dumps(background())[:-9].encode(), 0, "not valid JSON"),
        (gzip.compress(json.dumps(background()).encode())[:-9], 0, "cannot be read"),
        (b'{"success": false, "message": "No such resource"}', 0, "not with a likelihood"),
        (json.dumps(background()).encode(), 5, "cannot be downloaded"),
    ],
    ids=["cut JSON", "cut gzip", "error body", "dropped connection"],
)
def test_only_a_whole_likelihood_is_cached(hepdata, tmp_path, content, missing, cause):
    hepdata.filename, hepdata.content, hepdata.missing = "bkg.json", content, missing
    with pytest.raises(hf.InputError, match=cause):
        hf.download(DOI)
    assert not list((tmp_path / "cache").iterdir())


def test_a_busy_server_is_asked_again_but_not_for_ever(hepdata, tmp_path):
    hepdata.troubles = [503] * 50
    with pytest.raises(hf.InputError, match="503"):
        hf.download(DOI)
    assert hepdata.requests.count("/landing") == 5
    assert not list((tmp_path / "cache").iterdir())
    hepdata.troubles = [429, 500, 502]
    assert json.loads((hf.download(DOI) / "bkg.json").read_text()) == background()


def test_thousands_of_links_unpack_their_targets_once(archive, monkeypatch):
    opened, real = [], tarfile.TarFile.extractfile
    monkeypatch.setattr(
        tarfile.TarFile, "extractfile", lambda *given: opened.append(given[1].name) or real(*given)
    )
    links = {f"link{index}": ("ab"[index % 2],) for index in range(4000)}
    files = packed.read_files(archive(links | {"a": 0, "b": 1}))
    assert [files[name] for name in links] == [b"0", b"1"] * 2000
    assert opened == ["a", "b", "a", "b"]


def test_contrib_download_keeps_the_flags_of_pyhf(hepdata, tmp_path, command):
    arguments = ("contrib", "download", f"{hepdata.url}/landing")
    assert "--force" in command(*arguments, tmp_path / "out").stderr
    assert not hepdata.requests
    assert str(tmp_path / "out/top/bkg.json") in command(*arguments, tmp_path / "out", "-fv").stdout
    command(*arguments, tmp_path / "out.tar.gz", "-fc")
    assert (tmp_path / "out.tar.gz").read_bytes() == hepdata.content


@pytest.mark.parametrize("kind", ["tar", "zip", "link"])
def test_an_archive_writes_nothing_outside_its_folder(hepdata, tmp_path, kind):
    (tmp_path / "deep").mkdir()
    entries = {"way": ("..",), "way/stray.json": 1} if kind == "link" else {"../stray.json": 1}
    hepdata.content = pack({"bkg.json": background(), **entries}, kind)
    with pytest.raises(hf.InputError, match=r"outside|neither a file"):
        hf.download(DOI, tmp_path / "deep/out")
    assert not list((tmp_path / "deep").iterdir())


def test_an_archive_past_the_limit_is_refused(archive, monkeypatch):
    monkeypatch.setattr(packed, "MAX_UNPACKED_BYTES", 1000)
    with pytest.raises(hf.InputError, match="limit"):
        hf.open_archive(archive(ONE))


def test_patchsets_are_paired_by_digest_whatever_their_names(archive, command):
    first, second = background(), background((30, 9))
    files = {"a.json": first, "b.json": second, "a_s.json": patchset(second), "x.json": ("y.txt",)}
    path = archive(files | {"y.txt": patchset(first)})
    listed = json.loads(command("regions", path).stdout)["regions"]
    assert {r["name"]: r["patchset"] for r in listed} == {"a": "x.json", "b": "a_s.json"}
    assert_same(hf.scan(path, region="b"), hf.scan(second, YIELDS))
    with pytest.raises(hf.InputError, match=r"'a' \(3 points\), 'b'"):
        hf.scan(path)


def test_each_point_gets_its_best_expected_region(archive, command):
    strong, weak = YIELDS["m300_0"], YIELDS["m400_100"]
    points = {
        "A": {"p": strong, "q": weak, "r": weak},
        "B": {"p": weak, "q": strong, "r": {"SR": [1.0]}},
    }
    # B's deficit gives it the lower observed CLs for every point, which must not count.
    backgrounds = {"A": background((40, 15)), "B": background((8, 1))}
    files = {f"{region}/BkgOnly.json": document for region, document in backgrounds.items()}
    files |= {f"{r}/more/patch.{n}.json": patch(y) for r in points for n, y in points[r].items()}
    result = hf.load_scan(json.loads(command("scan", archive(files), "--region", "best").stdout))
    assert {row.name: row.region for row in result} == {"p": "A", "q": "B", "r": "A"}
    assert_same([result["p"]], hf.scan(backgrounds["A"], strong))
    assert "Region 'B' was left out" in result["r"].cls.notes[-1]


def test_signal_models_are_not_mixed_and_a_stale_digest_is_told(archive):
    files = {"bkg.json": background(), "wino.json": patchset(background())}
    path = archive(files | {"higgsino.json": patchset(background((1, 1)))}, "zip")
    assert hf.open_archive(path).names == ("bkg:higgsino", "bkg:wino")
    with pytest.raises(hf.InputError, match="several sets"):
        hf.scan(path, region="best")
    with pytest.raises(hf.DigestError):
        hf.scan(path, region="bkg:higgsino")
