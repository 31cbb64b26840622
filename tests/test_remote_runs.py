"""Whole commands over S3, HTTP and hf://, and what they never store or print."""

import hashlib
import json
import os
import shutil
from functools import partial
from urllib.parse import unquote, urlsplit

import pyarrow.parquet as pq
import pytest
from pool_files import put
from processes import run
from running import cli
from servers import SECRET, Handler, s3_server, web_server
from whole_job import contents

from dataselect.pool import remote

PASSWORD, SIGNATURE = "pass-7f3a9c1e", "sig-5b2d8e4f"


def rows(path):
    return pq.ParquetFile(path).read()


def shards(folder):
    return {name: data for name, data in contents(folder).items() if name != "dataselect.json"}


def saved_sae(job):
    return next(job.finished.glob("work/train-sae/*/sae.safetensors"))


def assert_nowhere(secrets, folder, processes):
    texts = {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    texts |= {path: repr(pq.read_metadata(path).metadata).encode() for path in folder.glob("*.parquet")}
    texts |= {number: (each.stdout + each.stderr).encode() for number, each in enumerate(processes)}
    assert not [place for place, text in texts.items() if any(word.encode() in text for word in secrets)]


@pytest.fixture
def bucket(job, tmp_path, monkeypatch):
    with s3_server(tmp_path / "s3", monkeypatch):
        yield shutil.copytree(job.pool, tmp_path / "s3" / "bucket" / "pool").parent


def test_pool_manifest_and_shards_on_s3(job, tmp_path, bucket):
    here, kept = tmp_path / "here", "s3://bucket/lists/keep.parquet"
    export = ["filter", "--within", kept, "--shard-size", 5, "-o", "s3://bucket/out/"]
    ran = [
        run(here, "train-sae", "s3://bucket/pool/*.tar", "--from", saved_sae(job)),
        run(here, "rank", "--ratio", 0.5, "-o", kept),
        run(here, *export, "--shard-size", 2),
        *(run(here, *export, "--part", f"{part}/2") for part in (1, 0)),
    ]
    assert [each.stdout for each in (ran[1], ran[-1])] == [
        f"{kept}\n",
        "s3://bucket/out/{00000..00003}.tar\n",
    ]
    assert rows(bucket / "lists" / "keep.parquet") == rows(job.finished / "keep.parquet")
    assert shards(bucket / "out") == shards(job.finished / "out")
    ran.append(run(here, "rank", "--debug", code=1, env={"AWS_SECRET_ACCESS_KEY": PASSWORD}))
    assert_nowhere([SECRET, PASSWORD], tmp_path, ran)


def test_an_output_store_that_refuses_fails_before_the_work(job, tmp_path, bucket):
    here, wrong = tmp_path / "here", {"AWS_SECRET_ACCESS_KEY": PASSWORD}
    failed = run(
        here, "rank", job.pool, "--method", "random", "-o", "s3://bucket/keep.parquet", code=1, env=wrong
    )
    assert "Cannot write s3://bucket/keep.parquet" in failed.stderr
    assert not (here / "work" / "decode").exists()


def impatient():
    remote.RETRY_WAITS, remote.STALL_SECONDS = (0,) * 4, 0.3


def test_a_web_server_that_stalls_drops_and_answers_503(job, tmp_path):
    fetch = partial(run, tmp_path, setup=impatient)
    with web_server(job.pool) as server:
        fetch("train-sae", f"{server.url}/{{000..003}}.tar", "--from", saved_sae(job))
        server.faults = ["drop", "busy", None, "stall", None, "busy", "drop"]
        fetch("rank", "--ratio", 0.5, "-o", "keep.parquet")
        assert not server.faults
        server.status = 503
        down = fetch("rank", "--ratio", 0.1, "-o", "keep.parquet", "--allow-missing", code=1)
    assert "the server answered 503" in down.stderr
    assert rows(tmp_path / "keep.parquet") == rows(job.finished / "keep.parquet")


class Guarded(Handler):
    def send_head(self):
        return super().send_head() if SIGNATURE in self.path else self.send_error(403)


def test_secrets_in_urls_are_in_no_file_and_no_message(job, tmp_path):
    served, here = shutil.copytree(job.pool, tmp_path / "served"), tmp_path / "here"
    put(served / "labels.csv", "key,kind\n" + "".join(f"{n:05},{n % 2}\n" for n in range(32)))
    put(served / "names.txt", "even\nodd\n")
    shutil.copy(job.finished / "keep.parquet", served), put(served / "bad.tar", "no tar")
    with web_server(served, Guarded) as server:

        def url(name, signature=SIGNATURE):
            return f"{server.url.replace('//', f'//me:{PASSWORD}@')}/{name}?signature={signature}"

        def command(signature):
            joins = ["--metadata", url("labels.csv", signature), "--class-names", url("names.txt", signature)]
            return ["filter", url("{000..003}.tar", signature), *joins, "--label", "kind", "--json"]

        within = ["--within", url("keep.parquet")]
        ran = [run(here, *command(SIGNATURE), *within, "-o", output) for output in ("a.parquet", "out/")]
        catalogs = list(here.glob("work/catalog/*"))
        ran.append(run(here, *command(f"{SIGNATURE}-renewed")))
        assert list(here.glob("work/catalog/*")) == catalogs
        for wrong in (
            [url("bad.tar")],
            [url("none.tar")],
            ["--within", url("none.csv")],
            ["-o", url("a.csv")],
        ):
            ran.append(run(here, *command(SIGNATURE), *wrong, "--debug", code=1, setup=impatient))
        ran += [run(here, "filter", "--debug", code=1), run(here, "status", "--json")]
    assert json.loads(ran[0].stdout)["kept"] == 16
    assert_nowhere([PASSWORD, SIGNATURE], here, ran)


def leaking_library():
    from dataselect.stages import finding

    def scan(*_, **__):
        raise ValueError(f"Invalid header value 'Bearer {os.environ['HF_TOKEN']}'")

    finding.scan = scan


def test_a_secret_of_the_environment_is_masked_in_a_librarys_error(job, tmp_path):
    failed = run(
        tmp_path, "rank", job.pool, "--debug", code=1, setup=leaking_library, env={"HF_TOKEN": PASSWORD}
    )
    assert "Traceback" in failed.stderr and "Bearer $HF_TOKEN" in failed.stderr
    assert PASSWORD not in failed.stderr


class Hub(Handler):
    """As much of the Hugging Face Hub as its file system asks for: one data set, `me/set`."""

    API, FILES = "/api/datasets/me/set", "/datasets/me/set/resolve/main/"

    def translate_path(self, path):
        return os.path.join(self.directory, unquote(urlsplit(path).path.removeprefix(self.FILES)))

    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        if path.startswith(self.FILES):
            return super().do_GET()
        if path.startswith(f"{self.API}/tree/main"):
            folder = path.removeprefix(f"{self.API}/tree/main").strip("/")
            return self.answer([each for each in self.entries() if os.path.dirname(each["path"]) == folder])
        return self.answer({"id": "me/set"}) if path.startswith(self.API) else self.send_error(404)

    def do_POST(self):
        asked = unquote(self.rfile.read(int(self.headers["Content-Length"])).decode())
        self.answer([each for each in self.entries() if f"paths={each['path']}&" in f"{asked}&"])

    def entries(self):
        yield {"type": "directory", "path": "pool", "oid": "0"}
        for name, data in contents(self.server.pool).items():
            yield {
                "type": "file",
                "path": f"pool/{name}",
                "size": len(data),
                "oid": hashlib.sha1(data).hexdigest(),
            }

    def answer(self, content):
        self.send_response(200)
        self.send_header("Content-Length", str(len(body := json.dumps(content).encode())))
        self.end_headers()
        self.wfile.write(body)


def test_a_pool_on_a_mock_of_the_hugging_face_hub(job, tmp_path):
    with web_server(job.home, Hub) as server:
        server.pool, server.faults = job.pool, ["drop"]
        hub = {"HF_ENDPOINT": server.url, "HF_TOKEN": PASSWORD, "HF_HOME": str(tmp_path / "hf")}
        arguments = ["--within", job.finished / "keep.parquet", "--shard-size", 5, "-o", f"{tmp_path}/out/"]
        environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")} | hub
        ran = cli("filter", "hf://datasets/me/set/pool/*.tar", *arguments, env=environment)
    assert shards(tmp_path / "out") == shards(job.finished / "out")
    assert_nowhere([PASSWORD], tmp_path, [ran])
