"""--push_to_hub, against a mock of the Hub's API on this machine."""

import base64
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from running import run
from stages import assert_refused

TOKEN = "made-up"


class Hub(BaseHTTPRequestHandler):
    """Keeps each repository as {"private": ..., "files": {name: bytes}}. Every file is small enough to need no LFS."""

    def log_message(self, *_):
        pass

    def answer(self):
        path, repositories = self.path.partition("?")[0], self.server.repositories
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if path == "/api/validate-yaml":
            return 200, {}
        if self.headers.get("Authorization") != f"Bearer {TOKEN}":
            return 401, {"error": "Invalid credentials"}
        if path == "/api/whoami-v2":
            return 200, {"name": "me"}
        if path == "/api/repos/create":
            asked = json.loads(body)
            name, is_private = f"{asked['organization']}/{asked['name']}", asked.get("visibility") == "private"
            repositories.setdefault(
                name, {"private": asked.get("private", is_private), "files": {".gitattributes": b""}}
            )
            return 200, {"url": f"{self.server.address}/{name}"}
        name, action = re.fullmatch(r"/api/models/([^/]+/[^/]+)/?(\w*).*", path).groups()
        if name not in repositories:
            return 404, {"error": "Repository not found"}
        files = repositories[name]["files"]
        if action == "tree":
            return 200, [{"type": "file", "path": file, "size": 0, "oid": "0"} for file in files]
        if action == "preupload":
            return 200, {
                "files": [file | {"uploadMode": "regular", "shouldIgnore": False} for file in json.loads(body)["files"]]
            }
        if action == "commit":
            return self.commit(name, map(json.loads, body.splitlines()))
        return 200, {
            "id": name,
            "private": repositories[name]["private"],
            "siblings": [{"rfilename": f} for f in files],
        }

    def commit(self, name, lines):
        if self.server.is_full:
            return 403, {"error": "Storage limit reached"}
        files = self.server.repositories[name]["files"]
        for line in lines:
            if line["key"] == "file":
                files[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
            elif line["key"] == "deletedFile":
                del files[line["value"]["path"]]
        return 200, {"commitOid": "0" * 40, "commitUrl": f"{self.server.address}/{name}/commit/{'0' * 40}"}

    def do_GET(self):
        status, reply = self.answer()
        self.send_response(status)
        self.send_header("Content-Length", str(len(text := json.dumps(reply).encode())))
        if status == 404:
            self.send_header("X-Error-Code", "RepoNotFound")
        self.end_headers()
        self.wfile.write(text)

    do_POST = do_GET


@pytest.fixture
def hub():
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.address, server.repositories, server.is_full = f"http://127.0.0.1:{server.server_port}", {}, False
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.fixture
def push(hub, llama, tmp_path):
    """huggingface_hub reads its address as it is imported, so a copy of export.py sets that for the forked process."""
    script = tmp_path / "pushing.py"
    script.write_text(
        f"import huggingface_hub.constants as c; c.ENDPOINT = {hub.address!r}\n"
        "import common, export; common.launch(export.main)"
    )

    def pushed(*flags, token=TOKEN):
        given = ("--model_name_or_path", llama, "--output_dir", tmp_path / "small-model", "--push_to_hub", *flags)
        return run(script, *given, ok=False, env={"HF_TOKEN": token, "no_proxy": "127.0.0.1"})

    return pushed


def test_the_export_alone_goes_to_a_private_repository(push, hub, tmp_path):
    folder = tmp_path / "small-model"
    assert push("--dry_run").returncode == 0 and not hub.repositories
    folder.mkdir()
    (folder / "notes.txt").write_text("mine")
    said = push("--overwrite_output_dir")
    assert f"Pushed to {hub.address}/me/small-model." in said.stdout, said.stderr
    ours = {
        path.name: path.read_bytes()
        for path in folder.iterdir()
        if path.name not in ("notes.txt", "nanoqat-files.json")
    }
    assert hub.repositories == {"me/small-model": {"private": True, "files": ours | {".gitattributes": b""}}}

    hub.repositories["me/small-model"]["files"]["picture.png"] = b"theirs"
    assert push("--format", "gguf", "--overwrite_output_dir").returncode == 0
    left = {".gitattributes", "picture.png", "model.gguf", "Modelfile", "README.md", "export.json"}
    assert hub.repositories["me/small-model"]["files"].keys() == left


def test_a_public_repository_takes_the_users_word(push, hub, tmp_path):
    hub.repositories["us/open"] = {"private": False, "files": {}}
    assert_refused(push("--hub_model_id", "us/open"), "us/open", "is public", "--hub_private_repo false")
    assert not (tmp_path / "small-model").exists()
    for name in ("us/open", "us/new"):
        assert push("--hub_model_id", name, "--hub_private_repo", "false").returncode == 0
        assert not hub.repositories[name]["private"] and "config.json" in hub.repositories[name]["files"]


def test_what_cannot_be_pushed_is_refused_before_the_export(push, hub, llama, tmp_path):
    hub.repositories["me/other"] = {"private": True, "files": {"model.safetensors": b"theirs"}}
    assert_refused(push("--hub_model_id", "other"), "me/other", "no export of nanoqat's")
    assert_refused(push(token="wrong"), "hf auth login")
    assert_refused(push("--hub_model_id", "a/b/c"), "a/b/c")
    unasked = run(
        "export.py", "--model_name_or_path", llama, "--output_dir", tmp_path / "x", "--hub_model_id", "a", ok=False
    )
    assert_refused(unasked, "--push_to_hub")
    assert not (tmp_path / "small-model").exists()
    assert hub.repositories == {"me/other": {"private": True, "files": {"model.safetensors": b"theirs"}}}


def test_a_failed_upload_leaves_the_export_and_can_be_repeated(push, hub, tmp_path):
    hub.is_full = True
    assert_refused(push(), "me/small-model", "is whole")
    assert (tmp_path / "small-model/config.json").exists()
    hub.is_full = False
    assert push().returncode == 0
    assert "model.safetensors" in hub.repositories["me/small-model"]["files"]
