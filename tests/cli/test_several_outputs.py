"""If any output of a run fails, none of the other outputs replaces an existing file."""

import sys

import numpy as np
import pytest
from PIL import Image

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")

# Each output's name starts with "out".
COMMANDS = {
    "fit": "sofia-fit table.csv --label y --encoder none -o out.gz --report out.html",
    "k-means": "sofia-kmeans --k 2 --training_file rows --test_file rows --model_out out.npz --plot out.png "
    "--cluster_assignments_out out.zst --cluster_mapping_out out.vw",
    "segments": "sofia-kmeans --k 2 --training_file table.csv --describe --model_out out.csv --assignments out.parquet",
    "dict": "sofia-dict rows --k 2 -o out.xz --plot out.png",
    "map": "sofia-map centres rows --gamma 1 --save out.npz -o out.csv",
    "ml": "sofia-ml --training_file rows --test_file rows --iterations 9 --model_out out --results_file out.bz2",
    "csv2libsvm": "csv2libsvm table.csv --label y --schema out.json -o out.gz",
    "images": "sofia-images patches pictures --count 5 --classes out.txt -o out.libsvm",
}
CREATE_ONLY_OUTPUTS = "out.json", "out.txt"  # If these exist, they are inputs.


def read_directory(directory):
    return {path.name: path.is_file() and path.read_bytes() for path in directory.iterdir()}


@pytest.fixture(autouse=True)
def input_files(tmp_path):
    (tmp_path / "rows").write_text("".join(f"{n % 2 * 2 - 1} 1:{n} 2:{n % 3}\n" for n in range(30)))
    (tmp_path / "table.csv").write_text("a,b,y\n" + "".join(f"{n / 7},{n % 3},{n % 2}\n" for n in range(30)))
    (tmp_path / "centres").write_text("0 0 0\n0 5 1\n")
    (tmp_path / "pictures/cat").mkdir(parents=True)
    Image.fromarray(np.arange(64, dtype=np.uint8).reshape(8, 8)).save(tmp_path / "pictures/cat/a.png")


@pytest.mark.parametrize("name", COMMANDS)
def test_failure_of_any_output_preserves_all_files(run_command, run_failing_command, tmp_path, name):
    command = COMMANDS[name].split()
    outputs = [argument for argument in command if argument.startswith("out")]
    replaced = [filename for filename in outputs if filename not in CREATE_ONLY_OUTPUTS]
    for filename in replaced:
        (tmp_path / filename).write_text("old")
        (tmp_path / f"full-{filename}").symlink_to("/dev/full")
    before = read_directory(tmp_path)
    failures = [(filename, f"absent/{filename}", "No such file") for filename in outputs]
    failures += [(filename, f"full-{filename}", "No space left") for filename in replaced]
    for output, failing_path, expected_message in failures:
        line = run_failing_command(*(failing_path if argument == output else argument for argument in command))
        assert line.startswith(f"{failing_path}: {expected_message}")
        assert read_directory(tmp_path) == before, failing_path
    run_command(*command)
    assert all((tmp_path / filename).read_bytes() != b"old" for filename in outputs)
