"""Real Vowpal Wabbit on raw columns, on the classic recipe's map, and on the map of `sofia-fit --for-vw`.

Scores are on the validation files of SOFIA_DATA, which are not used for tuning. The classic recipe's k and gamma
are its author's, and it clusters all of madelon's rows, as he did.
"""

import json
import tempfile
from pathlib import Path

from bench.harness import format_table, get_data_directory, measure_run

SEEDS = 0, 1, 2
MAX_NONZEROS = 312  # 300 similarities, and the columns.
SETS = {  # The metric, its target, and the classic recipe's clustered file, k, gamma and flags for VW.
    "kin8nm": ("rmse", 0.078, "train", 2600, 0.42, ""),
    "madelon": ("auc", 0.965, "all", 2867, 0.627, "--loss_function logistic"),
}


def run_script(directory, script):
    return measure_run(f'set -e; cd {directory}; vw() {{ python -m vowpalwabbit --quiet "$@"; }}\n{script}')


def score_vw_model(directory, test, map_command, metric):
    """Return the test score of model.vw in `directory`, and the mean number of non-zeros per training row."""
    prediction_command = f"{map_command} {test} | libsvm2vw > test.vw; vw -d test.vw -t -i model.vw -p predictions"
    scores = json.loads(run_script(directory, f"{prediction_command}; sofia-score {test} predictions --json").result)
    rows = (directory / "train.vw").read_bytes()
    return scores[metric], rows.count(b":") / rows.count(b"\n")


def compare_feature_maps(name, directory):
    metric, target, clustering_split, k, gamma, flags = SETS[name]
    train, test, unlabeled = (
        get_data_directory("SOFIA_DATA") / name / f"{split}.libsvm.txt"
        for split in ("train", "validation", clustering_split)
    )
    kmeans = f"sofia-kmeans --k {k} --init_type optimized_kmeans_pp --iterations 500 --random_seed 1"
    run_script(directory, f"{kmeans} < {unlabeled} > centres")
    lines = []
    for label, map_command in (
        ("Raw columns", "cat"),
        ("Classic", f"sofia-map centres --gamma {gamma} --threshold 0.01"),
        ("Local", "sofia-map centres --encoder local"),
    ):
        training_command = f"vw -d train.vw -c -k --passes 100 --holdout_off {flags} -f model.vw"
        run_script(directory, f"{map_command} {train} | libsvm2vw > train.vw; {training_command}")
        score, nonzeros = score_vw_model(directory, test, map_command, metric)
        lines.append([name, label, f"{metric.upper()} {score:.4f}", f"{nonzeros:.0f}", ""])
    for seed in SEEDS:
        tuning = run_script(directory, f"sofia-fit {train} --for-vw --seed {seed} -o map")
        run_script(directory, tuning.result)
        score, nonzeros = score_vw_model(directory, test, "sofia-map map", metric)
        is_met = nonzeros <= MAX_NONZEROS and (score >= target if metric == "auc" else score <= target)
        score_text = f"{metric.upper()} {score:.4f}"
        if not is_met:
            score_text += f" (misses {target})"
        lines.append([name, f"--for-vw --seed {seed}", score_text, f"{nonzeros:.0f}", f"{tuning.seconds:.0f}"])
    return lines


def main():
    with tempfile.TemporaryDirectory() as directory:
        lines = [line for name in SETS for line in compare_feature_maps(name, Path(directory))]
    print(format_table(["Set", "Features", "Score", "Non-zeros per row", "Seconds to tune"], lines))


if __name__ == "__main__":
    main()
