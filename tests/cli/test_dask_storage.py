"""Dask jobs on S3, on HTTP and on files that change. The tests start every server themselves, on loopback."""

import gzip
import os
import signal
import ssl
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import boto3
import pytest
import trustme
from moto.server import ThreadedMotoServer

from bench.dask_cluster import DaskCluster, read_parts
from sofia_py.io.dask import workers
from sofia_py.runtime.errors import SofiaError

pytestmark = pytest.mark.slow

KEYS = {"aws_access_key_id": "testing", "aws_secret_access_key": "testing"}
COPIES = 39  # Copies of the 3,000 rows of arm.train.libsvm: two splits.


@pytest.fixture(scope="module")
def s3():
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
            patch.delenv(name)
        endpoint = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
        settings = {name.upper(): value for name, value in KEYS.items()} | {
            "AWS_ENDPOINT_URL": endpoint,
            "FSSPEC_S3_ENDPOINT_URL": endpoint,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "no_proxy": "127.0.0.1",
        }
        for name, value in settings.items():
            patch.setenv(name, value)
        client = boto3.client("s3", endpoint_url=endpoint, **KEYS)
        client.create_bucket(Bucket="rows")
        yield Bucket(client)
    server.stop()


class Bucket:
    def __init__(self, client):
        self.client = client

    def put_object(self, key, data):
        self.client.put_object(Bucket="rows", Key=key, Body=data)

    def read_objects(self, prefix):
        entries = self.client.list_objects_v2(Bucket="rows", Prefix=prefix).get("Contents", [])
        keys = sorted(entry["Key"] for entry in entries)
        return {key: self.client.get_object(Bucket="rows", Key=key)["Body"].read() for key in keys}

    def read_parts(self, directory):
        assert self.read_objects(f"{directory}/_SUCCESS")
        return b"".join(self.read_objects(f"{directory}/part-").values())


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, s3):
    directory = tmp_path_factory.mktemp("cluster")
    (directory / "gcsfs.py").write_text("raise ImportError")  # Disable gs://, even if gcsfs is installed.
    with DaskCluster(directory) as cluster:
        cluster.add_workers(1, PYTHONPATH=os.pathsep.join([str(directory), os.environ.get("PYTHONPATH", "")]))
        yield cluster


@pytest.fixture(scope="module")
def rows(sample_directory):
    return (sample_directory / "arm.train.libsvm").read_bytes()


@pytest.fixture
def map_locally(run_command, tmp_path):
    (tmp_path / "centres").write_text("0 1 0 0 1 0 0 1 0\n0 0 1 1 0 1 1 0 1\n")
    return lambda rows: run_command("sofia-map", "centres", stdin=rows).stdout


@pytest.fixture
def make_command(map_locally, cluster):
    return lambda source, out, *flags: (
        *("sofia-map", "centres", source, "-o", out, "--scheduler", cluster.address),
        *flags,
    )


def test_s3_jobs_do_not_use_stale_listings(run_command, run_failing_command, make_command, map_locally, s3, rows):
    s3.put_object("in/a", rows * COPIES)
    s3.put_object("in/.a.partial", rows)
    run_command(*make_command("s3://rows/in/*", "s3://rows/first"))
    assert len(s3.read_objects("first/part-")) == 2
    assert s3.read_parts("first") == map_locally(rows * COPIES)

    s3.put_object("in/a", rows)
    s3.put_object("in/b.gz", gzip.compress(rows * 2))
    assert "another job" in run_failing_command(*make_command("s3://rows/in/*", "s3://rows/first"))
    for key in s3.read_objects("first/"):
        s3.client.delete_object(Bucket="rows", Key=key)
    run_command(*make_command("s3://rows/in/*", "s3://rows/first"))
    assert s3.read_parts("first") == map_locally(rows * 3)


def test_table_on_s3_is_fitted_and_predicted(run_command, cluster, s3, sample_directory):
    s3.put_object("flats.csv", (sample_directory / "flats.csv").read_bytes())
    on_cluster = "--scheduler", cluster.address
    run_command("sofia-fit", "s3://rows/flats.csv", "--label", "price", "-o", "model", *on_cluster)
    run_command("sofia-predict", "model", "s3://rows/flats.csv", "-o", "s3://rows/prices", *on_cluster)
    assert s3.read_parts("prices") == run_command("sofia-predict", "model", sample_directory / "flats.csv").stdout


def test_glob_characters_in_output_name_are_literal(run_command, make_command, map_locally, s3, rows):
    s3.put_object("plain", rows)
    s3.put_object("run1/_job/live.tmp", b"another job's")
    s3.put_object("run1/part-00000", b"1 1:1\n")
    neighbour = s3.read_objects("run1/")
    for name in "run[1]", "run?":
        run_command(*make_command("s3://rows/plain", f"s3://rows/{name}"))
        assert s3.read_parts(name) == map_locally(rows)
    assert s3.read_objects("run1/") == neighbour
    run_command(*make_command("s3://rows/run[1]/part-*", "s3://rows/again"))
    assert s3.read_parts("again") == map_locally(map_locally(rows))


def test_glob_matches_hidden_files_only_with_leading_dot(run_command, make_command, map_locally, rows, tmp_path):
    for name, copies in {"in[1]/a": 1, "in[1]/.b": 2, "in1/a": 3}.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(rows * copies)
    for pattern, out, copies in ("in[1]/*", "a::b", 1), ("in[1]/.*", "out", 2):
        run_command(*make_command(pattern, out))
        assert read_parts(tmp_path / out) == map_locally(rows * copies)


def test_rerun_recomputes_only_changed_inputs(
    run_command, run_failing_command, make_command, map_locally, rows, tmp_path
):
    (tmp_path / "in-a").write_bytes(rows)
    (tmp_path / "in-b").write_bytes(rows * COPIES + b"1 1:x\n")
    out = tmp_path / "out"
    assert f"in-b:{3000 * COPIES + 1}" in run_failing_command(*make_command("in-*", "out"))
    first = (out / "part-00000").stat().st_ino
    assert "another job" in run_failing_command(*make_command("in-*", "out", "--gamma", 3))
    run_command(*make_command("in-*", "out", "--max-bad-rows", 1))
    assert read_parts(out) == map_locally(rows * (COPIES + 1))

    (out / "_SUCCESS").unlink()
    (tmp_path / "in-b").write_bytes(rows * 2)  # One split fewer.
    run_command(*make_command("in-*", "out"))
    assert read_parts(out) == map_locally(rows * 3)
    assert (out / "part-00000").stat().st_ino == first


def test_storage_errors_name_driver_or_url(run_failing_command, make_command, s3, rows):
    s3.put_object("plain", rows)
    assert "gcsfs" in run_failing_command(*make_command("gs://rows/plain", "out"))
    assert "nothing://rows: Protocol not known" in run_failing_command(*make_command("nothing://rows", "out"))
    assert "s3://rows/none: No such file" in run_failing_command(*make_command("s3://rows/none", "out"))
    assert "bucket typo does not exist" in run_failing_command(*make_command("s3://rows/plain", "s3://typo/out"))


@contextmanager
def serve_http(get_response, supports_ranges=True, authority=None):
    """Serve what `get_response(method)` returns, a status code or a body and its ETag. Yield the URL."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            if isinstance(response := get_response(self.command), int):
                return self.send_error(response)
            (body, etag), byte_range = response, supports_ranges and self.headers["Range"]
            if byte_range:
                start, last = map(int, byte_range.removeprefix("bytes=").split("-"))
                body = body[start : last + 1]
            self.send_response(206 if byte_range else 200)
            self.send_header("Content-Length", len(body))
            if etag:
                self.send_header("ETag", etag)
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body)

        do_HEAD = do_GET

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        if authority:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            authority.issue_cert("127.0.0.1").configure_cert(context)
            server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.02]).start()
        try:
            yield f"{'https' if authority else 'http'}://127.0.0.1:{server.server_port}/rows"
        finally:
            server.shutdown()


@pytest.mark.parametrize("supports_ranges", [True, False])
def test_http_input_is_retried_after_transient_errors(
    run_command, make_command, map_locally, rows, tmp_path, supports_ranges
):
    requests = []

    def get_response(method):
        requests.append(method)
        fails = len(requests) <= 2 or (method == "GET" and requests.count("GET") in (3, 6))
        return 503 if fails else (rows * COPIES, "v1")

    with serve_http(get_response, supports_ranges) as url:
        run_command(*make_command(url, "out"))
    assert requests.count("GET") > 6
    assert len(list(tmp_path.glob("out/part-*"))) == 1 + supports_ranges
    assert read_parts(tmp_path / "out") == map_locally(rows * COPIES)


@pytest.mark.parametrize("tags", [("v1", "v2"), (None, None)])
def test_rerun_detects_changed_http_input(run_command, make_command, map_locally, rows, tmp_path, tags):
    versions = zip([rows, rows.replace(b" 1:0.", b" 1:1.")], tags)
    with serve_http(lambda _: version) as url:
        for version in versions:
            (tmp_path / "out/_SUCCESS").unlink(missing_ok=True)
            run_command(*make_command(url, "out"))
            assert read_parts(tmp_path / "out") == map_locally(version[0])


def test_input_modified_during_job_is_an_error(run_failing_command, make_command, cluster, rows, tmp_path):
    def get_response(_):
        return (rows * COPIES, f"v{(tmp_path / 'out/part-00000').exists() or (tmp_path / 'out/part-00001').exists()}")

    with serve_http(get_response) as url:
        assert run_failing_command(*make_command(url, "out")).startswith(f"{url}: the file changed during the job")
    assert not (tmp_path / "out/_SUCCESS").exists()

    requests = []
    with serve_http(lambda method: requests.append(method) or (rows, f"v{'GET' in requests}")) as url:
        assert "changed" in run_failing_command(
            "sofia-kmeans", "--k", 2, "--training_file", url, "--scheduler", cluster.address
        )


def test_http_403_and_untrusted_certificate_are_reported(run_failing_command, make_command, rows):
    with serve_http(lambda _: 403) as url:
        assert run_failing_command(*make_command(url, "out")) == f"{url}: the server returned HTTP 403 Forbidden"
    with serve_http(lambda _: (rows, "v1"), authority=trustme.CA()) as url:
        assert run_failing_command(*make_command(url, "out")).startswith(
            f"{url}: the server's TLS certificate is not trusted"
        )


def test_untrusted_scheduler_certificate_is_reported(run_failing_command, map_locally, tmp_path):
    server_authority, client_authority = trustme.CA(), trustme.CA()
    client_authority.cert_pem.write_to_path(tmp_path / "authority")
    client_authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "client")
    settings = {
        "DASK_DISTRIBUTED__COMM__TLS__CA_FILE": str(tmp_path / "authority"),
        "DASK_DISTRIBUTED__COMM__TLS__CLIENT__CERT": str(tmp_path / "client"),
    }
    with serve_http(
        lambda _: 404, authority=server_authority
    ) as url:  # The handshake fails before the protocol matters.
        address = url.replace("https", "tls").removesuffix("/rows")
        message = run_failing_command("sofia-map", "centres", "rows", "-o", "out", "--scheduler", address, env=settings)
    assert message.startswith(f"{address}: the server's TLS certificate is not trusted")


def test_heartbeat_timeout_applies_to_lost_but_not_busy_workers(tmp_path, monkeypatch):
    monkeypatch.setattr(workers, "HEARTBEAT_TIMEOUT_SECONDS", 4)
    with DaskCluster(tmp_path) as cluster:
        (worker,) = cluster.add_workers(1)
        with workers.connect_to_cluster(cluster.address) as connected:
            assert connected.run_task(time.sleep, 5) is None
            for signal_number in signal.SIGSTOP, signal.SIGKILL:
                os.killpg(worker.pid, signal_number)
                with pytest.raises(SofiaError, match="no worker heartbeat for 4 s"):
                    connected.run_task(time.sleep, 0)
