"""The real huggingface_hub against a mock Hub on loopback. Only the transfer of Xet chunks is replaced."""

import hashlib
import threading
import urllib.parse
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import onnx
import pytest

import onnxchain as oc
from support import noise, parse, save

pytest.importorskip("huggingface_hub")
COMMIT = "c0ffee" + "0" * 34


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def do_HEAD(self):
        repo, _, rest = self.path.lstrip("/").partition("/resolve/")
        revision, _, file = rest.partition("/")
        data, status, headers = self.server.files.get(file), 200, {"X-Repo-Commit": COMMIT}
        if repo == "owner/gated":
            status, headers = 403, {"X-Error-Code": "GatedRepo", "X-Error-Message": "Your request is awaiting review."}
        elif repo not in ("owner/repo", "datasets/owner/data"):
            status, headers = 404, {"X-Error-Code": "RepoNotFound", "X-Error-Message": "Repository not found"}
        elif urllib.parse.unquote(revision) not in ("main", "refs/pr/1", COMMIT):
            status, headers = (
                404,
                {"X-Error-Code": "RevisionNotFound", "X-Error-Message": f"Invalid rev id: {revision}"},
            )
        elif data is None:
            status, headers = 404, {"X-Error-Code": "EntryNotFound", "X-Error-Message": "Entry not found"}
        else:
            headers["ETag"] = f'"{hashlib.sha256(data).hexdigest()}"'
            if file in self.server.in_xet:
                headers |= {"X-Xet-Hash": xet_hash(data), "X-Xet-Refresh-Route": f"{self.server.url}/token"}
        body = data if status == 200 else b""
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        return body

    def log_message(self, *_):
        pass


def xet_hash(data):
    return hashlib.blake2s(data).hexdigest()


@pytest.fixture
def server(tmp_path, monkeypatch):
    model = parse("g (float[64] x) => (float[64] y) { y = MatMul(x, w) }", w=noise(64, 64))
    path = save(model, tmp_path / "source" / "m.onnx", save_as_external_data=True, location="m.onnx_data")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as mock:
        mock.url, mock.model, mock.cache = f"http://127.0.0.1:{mock.server_port}", onnx.load(path), tmp_path / "hub"
        mock.files = {f"onnx/{file.name}": file.read_bytes() for file in path.parent.iterdir()}
        mock.in_xet = set(mock.files)

        def xet_get(*, incomplete_path, xet_file_data, **_):
            by_hash = {xet_hash(data): data for data in mock.files.values()}
            Path(incomplete_path).write_bytes(by_hash[xet_file_data.file_hash])

        settings = {
            "ENDPOINT": mock.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": mock.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(mock.cache),
            "HF_HUB_DISABLE_XET": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
            "HF_HUB_ETAG_TIMEOUT": 10,
            "HF_HUB_OFFLINE": False,
        }
        for name, value in settings.items():
            monkeypatch.setattr(f"huggingface_hub.constants.{name}", value)
        monkeypatch.setattr("huggingface_hub.file_download.xet_get", xet_get)
        threading.Thread(target=mock.serve_forever, args=[0.01], daemon=True).start()
        yield mock
        mock.shutdown()


@pytest.mark.parametrize("in_xet", [[], ["onnx/m.onnx_data"], ["onnx/m.onnx"], ["onnx/m.onnx", "onnx/m.onnx_data"]])
def test_a_model_and_its_data_load_wherever_the_cache_keeps_them(server, in_xet):
    server.in_xet = in_xet
    assert oc.onnx_from_path("hf://owner/repo/onnx/m.onnx") == server.model
    snapshot = server.cache / "models--owner--repo" / "snapshots" / COMMIT / "onnx"
    assert oc.compare(snapshot / "m.onnx", server.model)
    if (snapshot / "m.onnx").is_symlink() and in_xet:
        assert (snapshot / "m.onnx").resolve().parent != (snapshot / "m.onnx_data").resolve().parent


@pytest.mark.parametrize("repo", ["owner/repo@refs/pr/1", f"owner/repo@{COMMIT}", "datasets/owner/data"])
def test_an_address_may_name_a_pull_request_a_commit_or_a_dataset(server, repo):
    assert oc.onnx_from_path(f"hf://{repo}/onnx/m.onnx") == server.model


@pytest.mark.symlinks
@pytest.mark.parametrize("target", ["secret", "hub/token"])
def test_a_link_that_leaves_the_blobs_is_refused(server, tmp_path, target):
    oc.onnx_from_path("hf://owner/repo/onnx/m.onnx")
    (tmp_path / target).write_bytes(bytes(1 << 16))
    (link,) = server.cache.glob("*/snapshots/*/onnx/m.onnx_data")
    link.unlink()
    link.symlink_to(tmp_path / target)
    with pytest.raises(oc.InputError, match="leads out of the model's folder"):
        oc.onnx_from_path(link.with_name("m.onnx"))


@pytest.mark.parametrize(
    ("address", "message"),
    [
        ("owner/gated/onnx/m.onnx", "owner/gated is gated.* The Hub says: Your request is awaiting review"),
        ("owner/repo@v9/onnx/m.onnx", "has no revision 'v9'. The Hub says: Invalid rev id: v9"),
        ("owner/other/onnx/m.onnx", "owner/other was not found.*hf auth login"),
        ("owner/repo/m.onnx", "the file was not found in owner/repo"),
        ("owner", "not of the form hf://owner/repo/file"),
        ("buckets/owner/bucket/m.onnx", "is in a bucket"),
    ],
)
def test_each_refusal_gets_its_own_reason(server, address, message):
    with pytest.raises(oc.InputError, match=message):
        oc.onnx_from_path(f"hf://{address}")
