"""`--memory` in the streaming tools: an error states the required size, and that size is sufficient."""

import re

import numpy as np
import pytest
from PIL import Image

from sofia_py.features.dictionary import Dictionary
from sofia_py.features.feature_map import FeatureMap
from sofia_py.features.steps.scaling import Standardize
from sofia_py.features.steps.tabular import OneHot
from sofia_py.kmeans.assignment import AssignmentJob
from sofia_py.model.model import StoredModel
from sofia_py.rows.columns import ModelColumns
from sofia_py.runtime import memory
from sofia_py.runtime.errors import SofiaError
from sofia_py.runtime.threads import map_in_order, use_threads

RNG = np.random.default_rng(0)


@pytest.mark.parametrize(
    "command, allocation",
    [
        ("sofia-map atoms.npy rows.npy --encoder omp --nonzeros 2", "the model"),
        ("sofia-images features few.npy large.png --stride 400", "the largest picture"),
        ("sofia-images features few.npy small.npy --grid 30,29,28,27 --encoder triangle", "pooling"),
        ("sofia-images patches small.npy --size 20 --count 20000", "the sample of patches"),
    ],
)
def test_memory_error_suggests_sufficient_size(run_command, run_failing_command, tmp_path, command, allocation):
    for name, shape in ("atoms", (4000, 4)), ("few", (500, 4)), ("rows", (9, 4)), ("small", (2, 140, 140)):
        np.save(tmp_path / name, RNG.random(shape, np.float32))
    Image.new("L", (2500, 2500)).save(tmp_path / "large.png")
    command = *command.split(), "-o", "out.npy"
    line = run_failing_command(*command, "--memory", "8M")
    assert allocation in line and not (tmp_path / "out.npy").exists()
    run_command(*command, "--memory", re.search(r"requires --memory (\d+M) or more", line)[1])
    low_memory_output = (tmp_path / "out.npy").read_bytes()
    run_command(*command)
    assert low_memory_output == (tmp_path / "out.npy").read_bytes()


@pytest.mark.parametrize("job_megabytes, expected_in_flight", [(1, 10), (200, 3), (700, 1)])
def test_job_size_limits_concurrency(job_megabytes, expected_in_flight):
    started = []
    with use_threads(8), memory.limit_memory(1000 << 20):
        memory.reserve_memory("the model", 300 << 20)
        memory.reserve_job_memory("a job", job_megabytes << 20)
        items = (started.append(index) or index for index in range(30))
        assert max(len(started) - index for index in map_in_order(int, items)) == expected_in_flight


def test_max_concurrency_limits_jobs_in_flight():
    started = []
    with use_threads(8):
        items = (started.append(index) or index for index in range(30))
        assert max(len(started) - index for index in map_in_order(int, items, max_concurrency=2)) == 2


def test_reservation_raises_only_under_memory_limit():
    with memory.limit_memory(1 << 30), pytest.raises(SofiaError, match="the sample requires memory 5120M or more"):
        memory.reserve_memory("the sample", 2 << 30, final_byte_count=5 << 30)
    memory.reserve_memory("the sample", 1 << 50)
    assert memory.get_max_concurrent_jobs() == np.inf


@pytest.mark.parametrize(
    "command",
    [
        "sofia-map wide.npy row.npy",
        "sofia-kmeans --model_in wide.npy --test_file row.npy --cluster_assignments_out -",
        "sofia-dict --describe wide.npy row.npy",
    ],
)
def test_suggested_size_covers_all_centres(run_command, run_failing_command, tmp_path, command):
    np.save(tmp_path / "wide", np.ones((100, 100_000), np.float32))
    np.save(tmp_path / "row", np.ones((1, 100_000), np.float32))
    required_size = re.search(
        r"the model requires --memory (\d+M)", run_failing_command(*command.split(), "--memory", "8M")
    )[1]
    run_command(*command.split(), "--memory", required_size)


def test_batch_size_accounts_for_densified_categories():
    levels = np.array([0, 3000])
    steps = OneHot(levels, np.zeros(2, np.float32)), Standardize(np.zeros(3001), np.ones(3001))
    feature_map = FeatureMap(Dictionary(np.zeros((8, 3001), np.float32)), steps=steps)
    model = StoredModel(ModelColumns(np.arange(1, 3, dtype=np.uint32)), (feature_map,))
    for job in model, AssignmentJob(model, "csv", None, False):
        assert 4 * 3001 * job.batch_rows < 16 << 20


@pytest.mark.parametrize("flags", ["--standardize", "--whiten", "--normalize-rows"])
def test_trainer_reports_peak_memory_requirement_first(run_command, run_failing_command, tmp_path, flags):
    (tmp_path / "rows").write_text("".join(f"1 {1 + row % 300}:{1 + row}\n" for row in range(3000)))
    command = f"sofia-dict rows --k 200 --method random {flags} -o model --memory".split()
    run_command(*command, re.search(r"--memory (\d+M) or more", run_failing_command(*command, "1M"))[1])
