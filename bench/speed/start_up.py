"""Start-up time, with a warm and with an empty kernel cache."""

import compileall

import sofia_py
from bench.harness import compare_timings, measure_run
from bench.speed.case import CaseResult


def measure_warm_start(inputs):
    compileall.compile_dir(sofia_py.__path__[0], quiet=1)  # As an install does.
    rows, model = inputs.directory / "60.libsvm", inputs.directory / "6.txt"
    rows.write_text("".join(inputs.kin8nm.read_text().splitlines(keepends=True)[:60]))
    measure_run(f"sofia-kmeans --k 6 < {rows} > {model}")
    timings = compare_timings({"sofia": f"sofia-map {model} {rows}", "imports": 'python -c "import numpy, click"'}, 20)
    yield CaseResult(
        "Warm `sofia-map`, 60 rows", timings["sofia"], "importing NumPy and click", timings["imports"], 1 / 1.5
    )


def measure_cold_start(inputs):
    """Time first runs, each with an empty cache. The baseline is numba's compilation of a trivial function."""
    rows, model, small_input = inputs.kin8nm, inputs.directory / "cold", inputs.directory / "1000.libsvm"
    measure_run(f"head -n 1000 {rows} > {small_input} && sofia-fit {small_input} -o {model}")
    centres = f"{model}.txt"
    jobs = {  # Each job has a limit, in multiples of the baseline.
        "`sofia-predict`": (f"sofia-predict {model} {rows}", 6),
        "k-means, mapping and `libsvm2vw`": (
            f"sofia-kmeans --k 1000 < {rows} > {centres} && sofia-map {centres} {rows} --top-k 50 | libsvm2vw",
            15,
        ),
        "`--compile`, for every tool": ("sofia-map --compile", 30),
    }
    baseline = compare_timings({"numba": 'python -c "import numba; numba.njit(lambda x: x + 1)(1)"'})["numba"]
    for name, (command, max_slowdown) in jobs.items():
        sofia = compare_timings({name: f"export SOFIA_CACHE=$(mktemp -d -p {inputs.directory}); {command} | wc"}, 2)[
            name
        ]
        yield CaseResult(f"First run of {name}", sofia, "numba compiling `x + 1`", baseline, 1 / max_slowdown)
