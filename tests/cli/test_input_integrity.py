"""Every input row, file and value is used or is named in an error, and the hint in that error works."""

import json
import re
import shlex

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import scipy.io
import scipy.sparse

import sofia_py
from sofia_py.sklearn import SofiaKMeans
from sofia_py.tables.formats import csv_layout, json_lines

MATRIX = np.array([[0, 1.5, 0], [2, 0, -3], [0, 4, 5]])
LINEAR_FIT = "sofia-fit", "--encoder", "none", "-o", "model"


@pytest.fixture
def convert_text(run_command, tmp_path):
    def convert_text(text, *flags, name="table.csv"):
        (tmp_path / name).write_text(text)
        return run_command("csv2libsvm", name, *flags).out.splitlines()

    return convert_text


def test_libsvm2vw_does_not_overwrite_second_vw_input(run_command, run_failing_command, tmp_path):
    for name, text in ("a.vw", "1 |a x\n"), ("a.txt", "1 |a x\n"), ("b.vw", "2 |a y\n"):
        (tmp_path / name).write_text(text)
    assert "pass -o - to read it" in run_failing_command("libsvm2vw", "a.txt", "b.vw", status=2)
    for arguments in ["a.vw", "b.vw"], ["a.txt", "b.vw", "-o", "-"]:
        assert run_command("libsvm2vw", *arguments).out == "1 |a x\n2 |a y\n"


@pytest.mark.parametrize(
    "flags", ["--label a --label b", "--header --no-header", "-o a --output b", "--fill 1 --fill=2"]
)
def test_repeated_flag_with_another_value_is_rejected(run_failing_command, flags):
    assert "is specified twice" in run_failing_command("csv2libsvm", *flags.split(), status=2)


def test_expanded_test_glob_is_not_trained_on(run_failing_command):
    error = run_failing_command(*LINEAR_FIT, "train", "--test", "test-1", "test-2", status=2)
    assert "test-1 is followed by test-2" in error


@pytest.mark.parametrize("block_characters", [500, 1 << 20])
@pytest.mark.parametrize(("header", "row", "empty_row"), [("a,b", "1,2", ","), ("a\tb", "1\t2", "\t"), ("a", "1", "")])
def test_empty_rows_keep_output_aligned(convert_text, monkeypatch, block_characters, header, row, empty_row):
    monkeypatch.setattr(csv_layout, "_BLOCK_CHARACTERS", block_characters)
    is_empty = [index % 7 == 0 for index in range(600)]
    text = "\n".join([header, *(empty_row if flag else row for flag in is_empty), "\n\n"])
    assert [line == "?" for line in convert_text(text, "--fill", 0)] == is_empty


def test_fit_skips_empty_rows(run_command, tmp_path):
    (tmp_path / "table.csv").write_text("x,y\n" + "".join(f"{n / 2},{n % 13}.5\n,\n" for n in range(30)))
    run_command(*LINEAR_FIT, "table.csv", "--label", "y", "--test", "table.csv")
    assert len(run_command("sofia-predict", "model", "table.csv").out.splitlines()) == 61


@pytest.mark.parametrize("last_row", ["Total,3,4", "Acme Corp,,"])
@pytest.mark.parametrize("row_count", [2, 400])
def test_possible_footer_requires_flag(convert_text, run_failing_command, last_row, row_count):
    text = "name,a,b\n" + "Eni,1,2\n" * row_count + f",,\n{last_row}\n"
    assert len(convert_text(text, "--footer")) == row_count
    assert len(convert_text(text, "--no-footer")) == row_count + 2
    assert f":{row_count + 3}: the row" in run_failing_command("csv2libsvm", "table.csv")


def test_directory_files_are_read_or_named(run_command, run_failing_command, tmp_path):
    (directory := tmp_path / "data").mkdir()
    for name in "a.json", "b.jsonl", "licenses.jsonl", "LICENSE", "dataset_info.json", "_SUCCESS":
        (directory / name).write_text('{"x": 1}\n')
    assert run_command("csv2libsvm", "data").out == "? 1:1\n" * 3
    for name in "c.txt", "_c.jsonl":
        (directory / name).write_text('{"x": 1}\n')
        assert name in run_failing_command("csv2libsvm", "data")
        (directory / name).unlink()


def test_json_keys_come_from_all_rows_and_files(run_command, run_failing_command, tmp_path, monkeypatch):
    monkeypatch.setattr(json_lines, "_BLOCK_CHARACTERS", 10)
    (tmp_path / "a.jsonl").write_text('{"a": 1}\n' * 3 + '{"a": 2, "y": 7}\n')
    (tmp_path / "b.jsonl").write_text('{"b": 3}\n')
    result = run_command("csv2libsvm", "a.jsonl", "b.jsonl", "--label", "y", "--fill", 0, "--schema", "schema")
    assert result.out == "? 1:1\n" * 3 + "7 1:2\n? 2:3\n"
    assert 'no row has the key "b"' in run_failing_command("csv2libsvm", "a.jsonl", "--schema", "schema")


def test_nested_json_keys_create_no_arrow_fields(convert_text, run_failing_command):
    lines = [json.dumps({"x": n + 0.5, "seen": {f"item{n}": 1}}) + "\n" for n in range(200)]
    assert convert_text("".join(lines), "--drop", "seen", name="t.jsonl") == [f"? 1:{n}.5" for n in range(200)]
    assert 'unsupported type "struct<>"' in run_failing_command("csv2libsvm", "t.jsonl")


@pytest.mark.parametrize(("header", "line_end"), [("", "\n"), ("300 2\n", " \n")])
def test_word_vectors_keep_literal_quotes(run_command, tmp_path, header, line_end):
    words = [f"word{n}" for n in range(300)]
    words[3], words[9], words[250], words[260] = '"', '"open', 'close"', ","
    lines = [f"{word} {n % 2}.5 -1.25{line_end}" for n, word in enumerate(words)]
    (tmp_path / "vectors.txt").write_text(header + "".join(lines))
    run_command("sofia-kmeans", "vectors.txt", "--id", 1, "--k", 2, "--assignments", "out.csv")
    assert pd.read_csv(tmp_path / "out.csv").id.tolist() == words


@pytest.mark.parametrize("header", ["", "a b c"])
def test_savetxt_matrix_is_read_without_flags(run_command, tmp_path, header):
    np.savetxt(tmp_path / "rows.txt", MATRIX.repeat(100, axis=0), header=header)
    run_command("sofia-kmeans", "rows.txt", "--k", 3, "-o", "centres.csv")
    centres = pd.read_csv(tmp_path / "centres.csv")[header.split() or ["1", "2", "3"]]
    assert sorted(centres.to_numpy().tolist()) == sorted(MATRIX.tolist())


def test_spark_vectors_are_read_as_dense(run_command, run_failing_command, tmp_path):
    fields = {"type": pa.int8(), "size": pa.int32(), "indices": pa.list_(pa.int32()), "values": pa.list_(pa.float64())}
    vectors = [{"type": 0, "size": 3, "indices": [0, 2], "values": [2, -3]}, None, {"type": 1, "values": [0, 4, 5]}]
    pq.write_table(pa.table({"v": pa.array(vectors * 100, pa.struct(fields))}), tmp_path / "t.parquet")
    assert run_command("csv2libsvm", "t.parquet").out == "? 1:2 3:-3\n?\n? 2:4 3:5\n" * 100
    pq.write_table(pa.table({"v": pa.array([vectors[0] | {"size": 2}], pa.struct(fields))}), tmp_path / "t.parquet")
    assert "invalid Spark vector" in run_failing_command("csv2libsvm", "t.parquet")


@pytest.mark.parametrize("name", ["rows.mtx", "rows.arff"])
def test_conversion_hint_for_foreign_format_works(run_command, run_failing_command, tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    scipy.io.mmwrite("rows.mtx", scipy.sparse.coo_array(MATRIX))
    header = "% a, b\n@relation r\n" + "".join(f"@attribute {letter} real\n" for letter in "abc") + "@data"
    np.savetxt("rows.arff", MATRIX, delimiter=",", header=header, comments="")
    conversion = run_failing_command("sofia-kmeans", name, "--k", 1).partition("with: ")[2]
    exec(conversion, {"scipy": scipy, "pandas": pd, "PATH": name})
    run_command("sofia-kmeans", re.search(r"rows\.\w+", conversion)[0], "--k", 1, "-o", "model.npz")
    distances = sofia_py.load_model("model.npz").with_encoder("squared-distance").transform(MATRIX)
    np.testing.assert_allclose(distances[:, 0], ((MATRIX - MATRIX.mean(axis=0)) ** 2).sum(axis=1), rtol=1e-5)


def test_csv_is_read_without_mimalloc(convert_text, monkeypatch):
    monkeypatch.setattr(pa, "supported_memory_backends", lambda: ["system"])
    monkeypatch.delattr(pa, "mimalloc_memory_pool")
    assert convert_text("a,b\n" + "1,2\n" * 400) == ["? 1:1 2:2"] * 400


def test_second_conversion_with_other_categories_requires_schema(run_command, run_failing_command, tmp_path):
    (tmp_path / "train.csv").write_text("town,y\nEly,1\nHull,2\n")
    (tmp_path / "test.csv").write_text("town,y\nHull,3\n")
    for output in "train.svm", "copy.svm":
        run_command("csv2libsvm", "train.csv", "--label", "y", "-o", output)
    command = "csv2libsvm", "test.csv", "--label", "y", "-o", "test.svm"
    run_command(*command, *shlex.split(run_failing_command(*command, status=2).partition("pass ")[2])[:2])
    assert (tmp_path / "test.svm").read_text() == "3 2:1\n"


@pytest.mark.parametrize("name", ["rows.svm", "rows.npy"])
def test_training_rejects_feature_that_float32_merges(run_command, run_failing_command, tmp_path, name):
    def write_rows(step):
        matrix = np.column_stack([np.arange(40) % 3, 1_700_000_001 + step * np.arange(40)])
        np.save(tmp_path / "rows.npy", matrix)
        sofia_py.write_libsvm(tmp_path / "rows.svm", matrix)

    write_rows(step=1)
    assert "feature 2 ranges from 1700000001 to 1700000040" in run_failing_command("sofia-kmeans", name, "--k", 2)
    for step in 0, 3600:
        write_rows(step)
        run_command("sofia-kmeans", name, "--k", 2)


@pytest.mark.parametrize(
    "X", [np.array([[0, 2**31 + n] for n in range(9)]), pd.DataFrame({"a": 0, "b": range(2**31, 2**31 + 9)})]
)
def test_estimator_rejects_feature_that_float32_merges(X):
    with pytest.raises(sofia_py.SofiaError, match="feature 2 ranges from 2147483648 to 2147483656"):
        SofiaKMeans(2).fit(X)
    assert len(set(SofiaKMeans(2).fit(X - 2**31).labels_)) == 2


@pytest.mark.parametrize("convert_matrix", [np.array, scipy.sparse.csr_array, pd.DataFrame])
def test_write_libsvm_keeps_digits_of_large_integers(tmp_path, convert_matrix):
    sofia_py.write_libsvm(tmp_path / "rows", convert_matrix([[20240229, 0], [2**31, 2**60 + 1]]), [2**60 + 3, 1])
    assert (tmp_path / "rows").read_text() == f"{2**60 + 3} 1:20240229\n1 1:{2**31} 2:{2**60 + 1}\n"


def test_long_integer_classes_do_not_merge(run_command, run_failing_command, tmp_path):
    indices = np.arange(60) % 3
    frame = pd.DataFrame({"x": [f"c{index}" for index in indices], "y": 731 * 10**15 + indices})
    frame.to_csv(tmp_path / "t.csv", index=False)
    run_command(*LINEAR_FIT, "t.csv", "--label", "y")
    assert run_command("sofia-predict", "model", "t.csv").out.split()[1:] == list(map(str, frame.y))
    sofia_py.write_libsvm(tmp_path / "t.svm", indices[:, None], frame.y)
    assert "equal in float64" in run_failing_command(*LINEAR_FIT, "t.svm")


def test_boolean_classes_are_predicted_as_booleans(run_command, tmp_path):
    frame = pd.DataFrame({"x": np.arange(60) % 2 + 0.5, "y": np.arange(60) % 2 == 1})
    frame.to_csv(tmp_path / "t.csv", index=False)
    run_command(*LINEAR_FIT, "t.csv", "--label", "y")
    np.testing.assert_array_equal(sofia_py.load_model(tmp_path / "model").predict(frame), frame.y, strict=True)


def test_null_marker_among_classes_requires_flag(convert_text, run_failing_command):
    text = "x,y\n1,yes\n2,NA\n3,no\n"
    assert convert_text(text, "--label", "y", "--missing", "NA") == ["1 1:1", "? 1:2", "0 1:3"]
    assert convert_text(text, "--label", "y", "--categorical", "y") == ["3 1:1", "1 1:2", "2 1:3"]
    assert ':3: "NA" in column "y"' in run_failing_command(*LINEAR_FIT, "table.csv", "--label", "y")


def test_id_like_column_is_used_if_it_predicts_label(run_command, run_failing_command, tmp_path):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"batch_no": rng.permutation(300), "x": rng.normal(size=300), "noise": rng.normal(size=300)})
    frame.assign(wave=np.sin(frame.batch_no / 20) + frame.noise / 3, kind=frame.batch_no // 100).to_csv(
        tmp_path / "t.csv", index=False
    )
    for label, is_dropped in ("noise", True), ("wave", False):
        assert ("dropped as ID" in run_command(*LINEAR_FIT, "t.csv", "--label", label).err) == is_dropped
    assert "determines the label; pass --keep" in run_failing_command(*LINEAR_FIT, "t.csv", "--label", "kind")
    run_command(*LINEAR_FIT, "t.csv", "--label", "kind", "--keep", "batch_no")


def test_compact_months_equal_iso_months(convert_text):
    expected = convert_text("month\n2021-11\n2021-12\n2022-01\n", "--header")
    assert convert_text("month\n202111\n202112\n202201\n") == expected


@pytest.mark.parametrize("periods", [(202151, 202152, 202201), (20213, 20214, 20221)])
def test_compact_weeks_and_quarters_are_rejected_as_time(run_failing_command, tmp_path, periods):
    (tmp_path / "t.csv").write_text("when,y\n" + "".join(f"{period},{period % 7}\n" for period in periods))
    assert "2021-W52" in run_failing_command(*LINEAR_FIT, "t.csv", "--label", "y", "--time", "when")


def test_date_format_hint_fits_all_unparsable_dates(convert_text, run_failing_command, tmp_path):
    expected = convert_text("day\n2022-01-02\n2022-01-25\n", "--schema", "schema")
    (tmp_path / "later.csv").write_text(text := "day\n01/02/22\n01/25/22\n")
    hint = run_failing_command("csv2libsvm", "later.csv", "--schema", "schema").partition("pass ")[2]
    assert convert_text(text, "--schema", "schema", *shlex.split(hint)[:2]) == expected


def test_integer_dictionary_in_parquet_is_categorical(run_command, tmp_path):
    pq.write_table(pa.table({"code": pa.array([20, 10]).dictionary_encode()}), tmp_path / "t.parquet")
    assert run_command("csv2libsvm", "t.parquet").out == "? 2:1\n? 1:1\n"


@pytest.mark.parametrize("decimal", [".", ","])
def test_wide_table_matches_its_narrow_parts(convert_text, decimal):
    frame = pd.DataFrame(np.random.default_rng(0).integers(-9, 9, (6, 200)) / 4).add_prefix("c")
    frame = frame.mask(frame == 1).assign(c70="007", c130="$2", c199="13/02/2024")
    texts = [
        frame.iloc[:, start : start + 50].to_csv(index=False, sep=";", decimal=decimal) for start in range(0, 200, 50)
    ]
    parts = [[re.findall(r":(\S+)", line) for line in convert_text(text)] for text in texts]
    lines = convert_text(frame.to_csv(index=False, sep=";", decimal=decimal))
    assert [re.findall(r":(\S+)", line) for line in lines] == [[v for part in row for v in part] for row in zip(*parts)]
