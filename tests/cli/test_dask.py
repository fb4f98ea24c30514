import gzip
import json
import os
import signal
import socket
from contextlib import suppress

import numpy as np
import pandas as pd
import pytest
from distributed import WorkerPlugin

from bench.dask_cluster import DaskCluster, list_parts, read_parts

pytestmark = pytest.mark.slow

COPIES = 120  # Copies of the 3,000 rows of arm.train.libsvm: at least four splits.


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with DaskCluster(tmp_path_factory.mktemp("cluster")) as cluster:
        cluster.add_workers(2)
        yield cluster


@pytest.fixture
def scheduler_flags(cluster):
    return "--scheduler", cluster.address


@pytest.fixture(scope="module")
def large_file(tmp_path_factory, sample_directory):
    path = tmp_path_factory.mktemp("rows") / "big.libsvm"
    path.write_bytes((sample_directory / "arm.train.libsvm").read_bytes() * COPIES)
    assert path.stat().st_size > 3 << 23
    return path


@pytest.fixture
def centres(run_command, sample_directory):
    rows = sample_directory / "arm.train.libsvm"
    run_command("sofia-kmeans", "--k", 5, "--random_seed", 1, "--training_file", rows, "--model_out", "centres")
    return "centres"


def test_concatenated_parts_equal_local_output(run_command, scheduler_flags, centres, large_file, tmp_path):
    local = run_command("sofia-map", centres, large_file, "--to", "vw", "--top-k", 2)
    distributed = run_command(
        "sofia-map", centres, large_file, "--to", "vw", "--top-k", 2, "-o", "out", *scheduler_flags
    )
    assert len(list_parts(tmp_path / "out")) >= 4
    assert read_parts(tmp_path / "out") == local.stdout
    assert distributed.err == local.err


def test_block_boundaries_match_local_run(run_command, scheduler_flags, sample_directory, tmp_path):
    """With 64 columns, distances come from BLAS, whose last bits depend on a row's neighbours."""
    digits = (sample_directory / "digits.train.libsvm").read_bytes()
    (tmp_path / "rows").write_bytes(b"a title\n" + digits * ((1 << 24) // len(digits)))
    run_command("sofia-kmeans", "--k", 7, "--model_out", "centres", stdin=digits)
    command = "sofia-map", "centres", "rows", "--precision", 9, "--skip-lines", 1
    run_command(*command, "-o", "out", *scheduler_flags)
    assert read_parts(tmp_path / "out") == run_command(*command).stdout


def test_vw_input_is_read_across_splits(run_command, scheduler_flags, sample_directory, tmp_path):
    (tmp_path / "rows").write_bytes(((sample_directory / "clicks.train.vw").read_bytes() + b"\n") * 40)
    run_command(
        "sofia-kmeans", "rows", "--k", 3, "--namespaces", "user", "-o", "m", "--assignments", "a", *scheduler_flags
    )
    assert "user^age" in run_command("sofia-dict", "--describe", "m", sample_directory / "clicks.test.vw").out
    assert read_parts(tmp_path / "a").splitlines()[-1].split(b",")[2] == b"119999"
    run_command("sofia-map", "m", "rows", "--append", "-o", "out", *scheduler_flags)
    assert len(list_parts(tmp_path / "out")) > 1
    assert read_parts(tmp_path / "out") == run_command("sofia-map", "m", "rows", "--append").stdout


def test_shard_assignments_match_local_run(run_command, scheduler_flags, tmp_path):
    rng, shards = np.random.default_rng(0), [tmp_path / f"{number}.npy" for number in range(3)]
    for shard in shards:
        np.save(shard, rng.normal(size=(70_000, 32)).astype("f2"))
    command = ("sofia-kmeans", *shards, "--k", 50, "--spherical", "--seed", 1, "--memory", "20M", "--assignments")
    run_command(*command, "local.parquet")
    run_command(*command, "spread.parquet", *scheduler_flags)
    local, distributed = (pd.read_parquet(tmp_path / f"{name}.parquet") for name in ("local", "spread"))
    pd.testing.assert_frame_equal(local, distributed)


def test_map_supports_globs_urls_and_compression(run_command, scheduler_flags, centres, sample_directory, tmp_path):
    lines = (sample_directory / "arm.train.libsvm").read_bytes().splitlines(keepends=True)
    for shard in range(3):
        (tmp_path / f"shard{shard}.gz").write_bytes(gzip.compress(b"".join(lines[shard * 1000 :][:1000])))
    (tmp_path / "empty").write_bytes(b"")
    np.save(tmp_path / "matrix.npy", np.eye(8))
    local = run_command("sofia-map", centres, "shard0.gz", "shard1.gz", "shard2.gz", "empty", "matrix.npy")
    inputs = f"file://{tmp_path}/shard*.gz", "empty", "matrix.npy"
    run_command("sofia-map", centres, *inputs, "-o", f"file://{tmp_path}/out.gz", *scheduler_flags)
    assert [part.name for part in list_parts(tmp_path / "out.gz")] == [f"part-0000{n}.gz" for n in range(5)]
    assert gzip.decompress(read_parts(tmp_path / "out.gz")) == local.stdout


def test_rerun_skips_finished_parts_and_rejects_different_job(
    run_command, run_failing_command, scheduler_flags, centres, large_file, tmp_path
):
    command, out = ("sofia-map", centres, large_file, "-o", "out", *scheduler_flags), tmp_path / "out"
    run_command(*command)
    expected, inodes = read_parts(out), [part.stat().st_ino for part in list_parts(out)]
    os.rename(out / "part-00001", tmp_path / "lost")
    os.truncate(out / "part-00002", 10)
    (out / "_job/killed.tmp").write_text("half a part")
    run_command(*command)
    assert read_parts(out) == expected
    assert not list(out.rglob("*.tmp"))
    assert [n for n, part in enumerate(list_parts(out)) if part.stat().st_ino != inodes[n]] == [1, 2]
    assert "another job" in run_failing_command(*command, "--gamma", 3)
    os.utime(large_file)
    assert "another job" in run_failing_command(*command)
    assert read_parts(out) == expected


def test_bad_row_error_has_file_and_line(
    run_command, run_failing_command, scheduler_flags, centres, large_file, tmp_path
):
    lines = large_file.read_bytes().splitlines(keepends=True)
    lines[300_000] = b"1 4:1.2.3\n"
    (tmp_path / "bad").write_bytes(b"".join(lines))
    expected = 'bad:300001: value "1.2.3" of feature 4 is not a number'
    assert run_failing_command("sofia-map", centres, "bad", "-o", "out", *scheduler_flags) == expected
    assert not (tmp_path / "out/_SUCCESS").exists()
    assert run_failing_command("sofia-kmeans", "--k", 3, "--training_file", "bad", *scheduler_flags) == expected

    command = "sofia-kmeans", "--model_in", centres, "--test_file", "bad", "--max_bad_rows", 1
    distributed = run_command(*command, "--cluster_assignments_out", "labels", *scheduler_flags)
    assert expected in distributed.err
    assert read_parts(tmp_path / "labels") == run_command(*command, "--cluster_assignments_out", "-").stdout


@pytest.mark.parametrize(
    "flags",
    [
        ("--opt_type", "batch_kmeans", "--iterations", 3, "--k", 9),
        ("--iterations", 50, "--memory", "3M", "--k", 9),
        ("--memory", "3M", "--k", "8:9"),
    ],
)
def test_kmeans_centres_match_local_run(run_command, scheduler_flags, large_file, tmp_path, flags):
    command = (
        "sofia-kmeans",
        "--random_seed",
        4,
        "--training_file",
        large_file,
        "--test_file",
        large_file,
        *flags,
    )
    command += "--objective_after_training", "--objective_on_test"
    local, distributed = (
        run_command(*command, "--model_out", "a"),
        run_command(*command, "--model_out", "b", *scheduler_flags),
    )
    np.testing.assert_allclose(np.loadtxt(tmp_path / "b"), np.loadtxt(tmp_path / "a"), atol=1e-6)
    assert (distributed.out, distributed.err) == (local.out, local.err)


def test_fit_and_predict_match_local_run(run_command, scheduler_flags, large_file, sample_directory, tmp_path):
    test = sample_directory / "arm.test.libsvm"
    command = "sofia-fit", large_file, "--k", 20, "--gamma", 0.1, "--scale", "standard", "--memory", "8M"
    command += "--test", test, "--unlabeled", test, "--json"
    local, distributed = run_command(*command, "-o", "a"), run_command(*command, "-o", "b", *scheduler_flags)
    assert json.loads(distributed.out)["test"] == pytest.approx(json.loads(local.out)["test"], rel=1e-5)
    run_command("sofia-predict", "b", large_file, "-o", "out", *scheduler_flags)
    assert read_parts(tmp_path / "out") == run_command("sofia-predict", "b", large_file).stdout


def test_for_vw_script_maps_on_cluster(run_command, scheduler_flags, sample_directory, tmp_path):
    lines = (sample_directory / "arm.train.libsvm").read_text().splitlines(keepends=True)
    for shard in 0, 1:
        (tmp_path / f"shard-{shard}").write_text("".join(lines[shard:300:2]))
    script = run_command("sofia-fit", "shard-*", "--for-vw", "--k", 20, "-o", "map", *scheduler_flags).out
    run_command("bash", "-ec", script.splitlines()[0])
    expected = run_command("bash", "-ec", "sofia-map map shard-0 shard-1 | libsvm2vw").out
    assert (tmp_path / "train.vw").read_text() == expected


def make_kill_plugin(after_tasks, marker):
    """Return a plugin that kills the first worker to run `after_tasks` tasks, and its nanny.

    A kill from another process could miss such a short job.
    """

    class KillPlugin(WorkerPlugin):  # A local class is pickled by value: workers cannot import this file.
        def setup(self, worker):
            self.state = worker.state

        def transition(self, key, start, finish, **_):
            if finish == "executing" and self.state.executed_count >= after_tasks:
                with suppress(FileExistsError):
                    marker.mkdir()
                    os.killpg(os.getpgrp(), signal.SIGKILL)

    return KillPlugin()


@pytest.mark.parametrize("tool", ["map", "kmeans"])
def test_killed_worker_does_not_change_output(run_command, centres, large_file, tmp_path, tool):
    lloyd = "sofia-kmeans --k 9 --opt_type batch_kmeans --iterations 12 --random_seed 1"
    command = {
        "map": ["sofia-map", centres, *[large_file] * 4, "-o"],
        "kmeans": [*lloyd.split(), "--training_file", large_file, "--model_out"],
    }[tool]
    run_command(*command, "local")
    with DaskCluster(tmp_path) as cluster:
        workers = cluster.add_workers(2)
        cluster.client.register_plugin(make_kill_plugin(after_tasks=5, marker=tmp_path / "died"))
        run_command(*command, "spread", "--scheduler", cluster.address)
        assert {worker.poll() for worker in workers} == {None, -signal.SIGKILL}
    if tool == "map":
        assert read_parts(tmp_path / "spread") == (tmp_path / "local").read_bytes()
    else:
        np.testing.assert_allclose(np.loadtxt(tmp_path / "spread"), np.loadtxt(tmp_path / "local"), atol=1e-6)


def test_unusable_cluster_reports_one_line_error(run_failing_command, centres, large_file, tmp_path):
    command = "sofia-map", centres, large_file, "-o", "out", "--scheduler"
    with socket.socket() as unresponsive:
        unresponsive.bind(("127.0.0.1", 0))
        assert "no Dask scheduler responded" in run_failing_command(
            *command, f"127.0.0.1:{unresponsive.getsockname()[1]}"
        )
    (tmp_path / "old/sofia_py-0.1.dist-info").mkdir(parents=True)
    (tmp_path / "old/sofia_py-0.1.dist-info/METADATA").write_text("Name: sofia-py\nVersion: 0.1\n")
    with DaskCluster(tmp_path) as cluster:
        assert "no workers" in run_failing_command(*command, cluster.address)
        cluster.add_workers(1, PYTHONPATH=str(tmp_path / "old"))
        assert "has sofia-py 0.1" in run_failing_command(*command, cluster.address)


def test_invalid_input_and_output_paths_are_rejected(
    run_failing_command, scheduler_flags, centres, large_file, tmp_path
):
    assert "an output directory" in run_failing_command("sofia-map", centres, large_file, *scheduler_flags, status=2)
    assert "requires input files" in run_failing_command("sofia-map", centres, "-o", "out", *scheduler_flags, status=2)
    assert ".npy" in run_failing_command("sofia-map", centres, large_file, "-o", "out.npy", *scheduler_flags, status=2)
    assert "No such file" in run_failing_command("sofia-map", centres, "none*", "-o", "out", *scheduler_flags)
    (tmp_path / "file").write_text("kept")
    assert "is a file" in run_failing_command("sofia-map", centres, large_file, "-o", "file", *scheduler_flags)
    assert "a URL can only" in run_failing_command("sofia-map", centres, f"file://{large_file}")
    assert "a URL can only" in run_failing_command(
        "sofia-map", f"file://{tmp_path}/centres", large_file, "-o", "out", *scheduler_flags
    )


def test_dask_is_not_imported_without_scheduler(run_command, centres, sample_directory):
    imports = run_command(
        "sofia-map", centres, sample_directory / "arm.test.libsvm", env={"PYTHONPROFILEIMPORTTIME": "1"}
    ).err
    assert "numpy" in imports
    assert not any(name in imports for name in ("distributed", "dask", "fsspec"))


def test_partitioned_text_table_fit_matches_local_run(run_command, scheduler_flags, sample_directory, tmp_path):
    flats = pd.read_csv(sample_directory / "flats.csv")
    notes = [f"flat {n} with a view and {'gold' if p > 2e5 else 'tin'} taps" for n, p in enumerate(flats.price)]
    flats.assign(note=notes, half=flats.index % 2).to_parquet(tmp_path / "flats", partition_cols=["half"])
    (tmp_path / "flats/_SUCCESS").touch()
    fit = "sofia-fit", "flats", "--label", "price", "--id", "id", "--encoder", "none"
    assert run_command(*fit, "-o", "spread", *scheduler_flags).err == run_command(*fit, "-o", "local").err
    run_command("sofia-predict", "spread", "flats/", "-o", "out", *scheduler_flags)
    assert read_parts(tmp_path / "out") == run_command("sofia-predict", "local", "flats").stdout


def test_rare_levels_and_zero_weights_are_counted_across_shards(
    run_command, scheduler_flags, sample_directory, tmp_path
):
    flats = pd.read_csv(sample_directory / "flats.csv").assign(w=1)
    flats.loc[:3, "district"], flats.loc[4:9, "district"] = "Rarity", "Sixways"
    flats.loc[10:19, ["district", "w"]] = "Rarity", 0
    flats["note"] = [f"flat {n} in {district} has a view" for n, district in enumerate(flats.district)]
    for shard in 0, 1:
        flats[shard::2].to_csv(tmp_path / f"shard-{shard}.csv", index=False)
    fit = "sofia-fit", "shard-0.csv", "shard-1.csv", "--label", "price", "--id", "id", "--weight", "w"
    fit += "--time", "listed", "--no-stored-rows"
    assert run_command(*fit, "-o", "spread", *scheduler_flags).err == run_command(*fit, "-o", "local").err
    assert (
        run_command("sofia-predict", "spread", "shard-0.csv").out
        == run_command("sofia-predict", "local", "shard-0.csv").out
    )
    stored = b"".join(array.tobytes() for array in np.load(tmp_path / "spread").values())
    assert b"Sixways" in stored and b"Rarity" not in stored


def test_table_fit_and_predictions_match_local_run(run_command, scheduler_flags, sample_directory, tmp_path):
    flats = pd.read_csv(sample_directory / "flats.csv")
    flats[:120].to_csv(tmp_path / "shard-0.csv.gz", index=False)
    flats[120:].iloc[:, ::-1].to_parquet(tmp_path / "shard-1.parquet", index=False)
    shards = "shard-0.csv.gz", "shard-1.parquet"
    fit = "sofia-fit", "--label", "price", "--id", "id", "--k", 20
    local = run_command(*fit, *shards, "-o", "local")
    assert run_command(*fit, "shard-*", "-o", "spread", *scheduler_flags).err == local.err
    expected = run_command("sofia-predict", "local", *shards)
    run_command("sofia-predict", "spread", "shard-*", "-o", "out", *scheduler_flags)
    assert read_parts(tmp_path / "out") == expected.stdout
    run_command("sofia-predict", "spread", "shard-*", "-o", "out.parquet", *scheduler_flags)
    assert pd.read_parquet(tmp_path / "out.parquet").id.tolist() == flats.id.tolist()


@pytest.mark.parametrize("inputs", [["shards"], ["./shards/0.npy", "shards/1.npy"]])
def test_assignment_ids_match_local_run(run_command, scheduler_flags, tmp_path, inputs):
    (tmp_path / "shards").mkdir()
    for index in range(2):
        np.save(tmp_path / f"shards/{index}.npy", np.random.default_rng(index).normal(size=(50, 4)))
    run_command("sofia-kmeans", *inputs, "--k", 3, "-o", "model.npz", "--assignments", "local.csv")
    run_command("sofia-kmeans", *inputs, "--model_in", "model.npz", "--assignments", "parts", *scheduler_flags)
    assert read_parts(tmp_path / "parts") == (tmp_path / "local.csv").read_bytes()


@pytest.mark.parametrize("flags", [(), ("--fast",)])
def test_far_rows_beyond_memory_get_centres(run_command, scheduler_flags, tmp_path, flags):
    (tmp_path / "shards").mkdir()
    for index in range(5):
        rows = np.random.default_rng(index).normal(size=(20_000, 4))
        rows[0] = 1000 * (index + 1)
        np.save(tmp_path / f"shards/{index}.npy", rows)
    command = "sofia-kmeans", "shards", "--k", 8, "--seed", 0, "--memory", "1M", *flags
    run_command(*command, "-o", "centres.npy", *scheduler_flags)
    np.testing.assert_allclose(np.sort(np.load(tmp_path / "centres.npy")[:, 0])[3:], np.arange(1000, 6000, 1000))
