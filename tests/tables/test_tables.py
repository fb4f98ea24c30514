"""Conversion of delimited text to libsvm rows: layout detection, cell parsing, schemas and errors."""

import csv
import io
import json
import logging
import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.datasets import load_svmlight_file

from sofia_py.io.file_source import LocalFileSource
from sofia_py.runtime.errors import SettingError, SofiaError, render_settings
from sofia_py.tables import heuristics
from sofia_py.tables.cells import DATE, MISSING, TEXT, CellParser
from sofia_py.tables.convert import convert_to_libsvm, load_schema, serialise_schema
from sofia_py.tables.formats import csv_layout
from sofia_py.tables.inference import infer_schema
from sofia_py.tables.matching import validate_schema_flags
from sofia_py.tables.settings import InferenceOptions, TableSettings


@pytest.fixture(scope="module")
def to_libsvm(tmp_path_factory):
    directory = tmp_path_factory.mktemp("tables")

    def to_libsvm(*texts, schema=None, **flags):
        paths = [directory / f"{number}.csv" for number in range(len(texts))]
        for path, text in zip(paths, texts):
            path.write_bytes(text if isinstance(text, bytes) else text.encode())
        table_settings = TableSettings(**flags)
        inputs = LocalFileSource(list(map(str, paths)))
        to_libsvm.schema = schema = schema or infer_schema(inputs, table_settings, InferenceOptions())
        return b"".join(convert_to_libsvm(inputs, schema, table_settings)).decode()

    return to_libsvm


CLEAN = "town,size,price,y\nSão Rio,1.5,1200,1\nOld Town,-2.25,30,0\nSão Rio,0,4,1\n"
ROWS = "1 2:1 3:1.5 4:1200\n0 1:1 3:-2.25 4:30\n1 2:1 4:4\n"
HEADER, BODY = CLEAN.split("\n", 1)
SEMICOLONS = CLEAN.replace(",", ";")
CSV_VARIANTS = {
    "clean": CLEAN,
    "crlf": CLEAN.replace("\n", "\r\n"),
    "mac": CLEAN.replace("\n", "\r"),
    "no final newline": CLEAN.strip(),
    "byte order mark": "\ufeff" + CLEAN,
    "semicolons": SEMICOLONS,
    "decimal commas": SEMICOLONS.replace(".", ","),
    "thousands points": SEMICOLONS.replace(".", ",").replace("1200", "1.200"),
    "thousands spaces": SEMICOLONS.replace(".", ",").replace("1200", "1\xa0200"),
    "thousands commas": CLEAN.replace("1200", '"1,200"'),
    "quoted decimal commas": CLEAN.replace("1.5", '"1,5"').replace("-2.25", '"-2,25"'),
    "money": CLEAN.replace("1200", '"$1,200"').replace(",30", ", $ 30 "),
    "brackets": CLEAN.replace("-2.25", "(2.25)"),
    "minus sign": CLEAN.replace("-", "−"),
    "trailing minus": CLEAN.replace("-2.25", "2.25-"),
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", "|"),
    "padding": CLEAN.replace(",", " ,  "),
    "all quoted": "".join(f'"{line}"\n'.replace(",", '", "') for line in CLEAN.splitlines()),
    "sep line": "sep=;\n" + SEMICOLONS,
    "title": "Flats, 2024\n\n" + CLEAN,
    "padded title": "Flats,,,\n,,,\n" + CLEAN,
    "export details": "# by hand\nYear:,2024,,\n" + CLEAN,
    "commented header": "# " + CLEAN,
    "groups of columns": "Place,Values,,\n" + CLEAN,
    "units": f"{HEADER}\n,m²,EUR,-\n{BODY}",
    "blank rows": CLEAN.replace("\n", "\n\n  \n"),
    "trailing delimiter": CLEAN.replace("\n", ",\n"),
    "trailing delimiter below the header": f"{HEADER}\n" + BODY.replace("\n", ",\n"),
    "footnote": CLEAN + "Source: a survey\n",
    "joined files": CLEAN.replace("Old", f"\ufeff{HEADER}\nOld"),
    "row names": "".join(f"{i or ''},{line}\n" for i, line in enumerate(CLEAN.splitlines())),
    "names in capitals": f"{HEADER.upper()}\n{BODY}",
    "separate accents": CLEAN.replace("ã", "a\u0303", 1),
}


@pytest.mark.parametrize("variant", CSV_VARIANTS)
def test_csv_variants_give_same_rows_as_clean_file(to_libsvm, variant):
    assert to_libsvm(CSV_VARIANTS[variant], label="y") == ROWS
    schema = to_libsvm.schema
    assert to_libsvm(CSV_VARIANTS[variant], label="-1") == ROWS
    assert to_libsvm(CLEAN, schema=schema) == ROWS
    to_libsvm(CLEAN, label="y")
    assert to_libsvm(CSV_VARIANTS[variant], schema=to_libsvm.schema) == ROWS


@pytest.mark.parametrize(
    "variant", [variant for variant in CSV_VARIANTS if variant != "row names"]
)  # Row names cannot repeat.
def test_arrow_parser_matches_row_parser_on_long_files(to_libsvm, monkeypatch, variant):
    """After the first 200 lines, pyarrow parses a file one block at a time."""
    rows = CSV_VARIANTS[variant].splitlines(keepends=True)
    row_index = next(number for number, row in enumerate(rows) if "Old Town" in row)
    first, second, third = ROWS.splitlines(keepends=True)
    for block_characters, count in (1 << 20, 200), (1 << 20, 300), (999, 300):
        monkeypatch.setattr(csv_layout, "_BLOCK_CHARACTERS", block_characters)
        text = "".join([*rows[:row_index], *rows[row_index : row_index + 1] * count, *rows[row_index + 1 :]])
        assert to_libsvm(text, label="y") == first + second * count + third


@pytest.mark.parametrize(
    ("text", "flags", "rows"),
    [
        (BODY, {"label": "4"}, ROWS),
        ("A title\n" + BODY.replace("\n", ",\n"), {"label": "-1"}, ROWS),
        ("1,5;2,5\n3,5;4,5\n", {}, "? 1:1.5 2:2.5\n? 1:3.5 2:4.5\n"),
        ("1,2,a;b\n3,4,a;b\n", {}, "? 1:1 2:2 3:1\n? 1:3 2:4 3:1\n"),
        (" 1  2.5 3 \n 4 5 6\n", {"label": "1"}, "1 1:2.5 2:3\n4 1:5 2:6\n"),
        ("x\n1.250\n+2E3\n", {}, "? 1:1.250\n? 1:+2E3\n"),
        ("town\nOld Town\nOld Town\n", {}, "? 1:1\n? 1:1\n"),
        ("a,x\nb,x\n", {}, "? 1:1 3:1\n? 2:1 3:1\n"),
        ("town,2019,2020\na,5,7\n", {"id": "town"}, "? 1:5 2:7 # a\n"),
        ("x,y\n1,no\n2,yes\n3,\n", {"label": "y"}, "0 1:1\n1 1:2\n? 1:3\n"),
        ("x,y\n1,c\n2,a\n3,b\n", {"label": "y"}, "3 1:1\n1 1:2\n2 1:3\n"),
        ("x,y\n1,TRUE\n2,False\n3,true\n", {"label": "y"}, "1 1:1\n0 1:2\n1 1:3\n"),
        ("x,y\n1,+\n2,-\n", {"label": "y"}, "0 1:1\n1 1:2\n"),
        ("x,y\n1,1\nNA,2\n#DIV/0!,3\n,4\n4,n/a\n", {"label": "y"}, "1 1:1\n2 1:2.5\n3 1:2.5\n4 1:2.5\n? 1:4\n"),
        ("x\n1\n-999.0\n3\n", {"missing": ["-999"]}, "? 1:1\n? 1:2\n? 1:3\n"),
        ("x\n1\n?\n", {"fill": 0.0}, "? 1:1\n?\n"),
        ("x,y\nNA,1\nEU,2\n,3\n", {"label": "y"}, "1 2:1\n2 1:1\n3\n"),
        ("zip,y\n01,1\n1,2\n", {"label": "y", "categorical": ["zip"]}, "1 1:1\n2 2:1\n"),
        ("x,y\n1st,1\n2nd,2\n", {"label": "y"}, "1 1:1\n2 2:1\n"),
        ("x,y\n0,1\n1-5,2\n6+,3\n", {"label": "y"}, "1 1:1\n2 2:1\n3 3:1\n"),
        ("x,w\n12%,3 kg\n0.5%,4 kg\n", {}, "? 1:12 2:3\n? 1:0.5 2:4\n"),
        ("d\n1970-01-03\n1970/1/2 12:00\n", {}, "? 1:2\n? 1:1.5\n"),
        ("d\n02/01/1970\n", {"date_format": ["%d/%m/%Y"]}, "? 1:1\n"),
        ("d\n02/01/1970\n13.1.1970 6:00\n", {}, "? 1:1\n? 1:12.25\n"),
        ("d\n2/1/1970 12:00 AM\n1/13/1970 6:00:00 pm\n", {}, "? 1:31\n? 1:12.75\n"),
        ('d\n2 Feb 1970\n"January 3, 1970"\n04-JAN-1970\n1970.01.05\n', {}, "? 1:32\n? 1:2\n? 1:3\n? 1:4\n"),
        ("x,y\nOld Town,1\nold town.,2\nRio,3\n", {"label": "y", "merge_spellings": True}, "1 1:1\n2 1:1\n3 2:1\n"),
        ("d\n19700102\n", {"date_format": ["%Y%m%d"]}, "? 1:1\n"),
        ("d\n20240222\n20240301\n", {}, "? 1:19775\n? 1:19783\n"),
        ("d\n2022-11-25 04:29:06\n1970-01-02 00:00\n", {}, "? 1:19321.18687\n? 1:1\n"),
        ("d\n2024-01-01 00:00\n2024-01-01 00:09\n", {}, "?\n? 1:0.00625\n"),
        ("t\n1700000001\n1700000004\n", {}, "?\n? 1:3\n"),
        ("t\n1700000001000\n1700000004500\n", {}, "?\n? 1:3.5\n"),
        ("t\n00:00:30\n1:02 PM\n1h 30m\n", {}, "? 1:30\n? 1:46920\n? 1:5400\n"),
        ("x,y\n07,1\n7,2\n007,3\n", {"label": "y"}, "1 2:1\n2 3:1\n3 1:1\n"),
        ("x,y\n1.2.3,1\n10.0.0.1,2\n", {"label": "y"}, "1 1:1\n2 2:1\n"),
        ("x,y\n20,1\n30,2\n50plus,3\n", {"label": "y"}, "1 1:1\n2 2:1\n3 3:1\n"),
        ('y\tx\n1\t"Big\n2\tdesk\n3\t24"\n', {"label": "y"}, "1 1:1\n2 3:1\n3 2:1\n"),
        ("x, x ,y\n1,2,3\n", {"label": "2"}, "2 1:1 2:3\n"),
        ('a,b,"c,d",e\n1,2,3,4\n', {"drop": ["a,2", "c,d"]}, "? 1:4\n"),
        ('id,x\n"a\r\n1 2:3 ""b""",1\n', {"id": "id"}, '? 1:1 # a 1 2:3 "b"\n'),
        ("x,y,z\n1,2,3\n4,5\n", {"pad_rows": True}, "? 1:1 2:2 3:3\n? 1:4 2:5 3:3\n"),
        ("x,y\n1,2\n3\nabc,4\n5,6\n", {"max_bad_rows": 2}, "? 1:1 2:2\n? 1:5 2:6\n"),
        ("x;y\n1.234;2\n", {"decimal": ","}, "? 1:1234 2:2\n"),
        ('x,tags\n1.250,"1,2"\n', {"drop": ["tags"]}, "? 1:1.250\n"),
        ("1,2\nx,y\n3,4\n", {"skip_lines": 1}, "? 1:3 2:4\n"),
        (CLEAN.encode("utf-16"), {"label": "y", "encoding": "utf-16"}, ROWS),
        (CLEAN.encode("cp1252"), {"label": "y", "encoding": "cp1252"}, ROWS),
    ],
)
def test_csv_converts_to_expected_libsvm_rows(to_libsvm, text, flags, rows):
    assert to_libsvm(text, **flags) == rows


NUMBERS = "".join(f"{n},{n}\n" for n in range(30000))


@pytest.mark.parametrize(
    ("text", "flags", "message"),
    [
        ("x;y\n1.234;2\n", {}, ':2: "1.234" may have.*--decimal'),
        ('x,y\n2,2\n"1,234",2\n', {}, ':3: "1,234" may have.*--decimal'),
        ("x;y\n1.5;2,5\n2.5;3,5\n3.5;4,5\n", {}, "decimal mark.*--decimal"),
        ("price\n1,5\n2,5\n", {}, "--delimiter"),
        ("a,b\nc,d\n", {}, ":1: .*--header or --no-header"),
        ("town,2019,2020\na,5,7\nb,6,8\n", {}, "--header"),
        ("0,1,2\n.5,.6,.7\n", {}, "--header"),
        ("low,more\nlow,2\nhigh,3\nlow,4\nhigh,2\n", {}, "--header"),
        ("1,oops,3\n4,5,6\n7,8,9\n", {}, "--header"),
        pytest.param(f"x,y\n{NUMBERS}late,1\n", {}, ':30002: "late" in column "x".*--categorical', id="late"),
        ("x\n1\n2\ninf\n", {}, ':4: "inf".*--missing'),
        ("x\n1\n2\n1e39\n", {}, ':4: "1e39"'),
        ("x\n1\n2\n1_0\n", {}, ':4: "1_0"'),
        ("x\n12%\n0.13\n", {}, ':3: "0.13"'),
        ("x\n$1\n€2\n", {}, ':3: "€2"'),
        ("d,x\n01/02/2024,1\n", {}, ":2: .*--date-format"),
        ("d,x\n13/02/2024,1\n02/13/2024,1\n", {}, ":2: .*--date-format"),
        ("d,x\n13/02/24,1\n", {}, ":2: .*--date-format"),
        ("d,x\n02/13/2024,1\n", {"date_format": ["%d/%m/%Y"]}, ":2: .*--date-format"),
        ('x,y\n"a\nb",1\n2\n', {}, ":4: expected 2 cells in the row, got 1; .*--pad-rows"),
        ("x,y\n1,2\n1,2,3\n4,5\n", {}, ":3: expected 2 cells in the row, got 3"),
        ("x,y\na,1,5\nb,2,5\n", {"label": "y"}, ":2: expected 2 cells in the row, got 3"),
        ('x,y\n1,"a\n2,b\n', {}, ":2: malformed quoted cell"),
        (CLEAN.encode("utf-16"), {}, "--encoding"),
        ("x,y\n1,2\n".encode("utf-16-le"), {}, "--encoding"),
        (CLEAN.encode("cp1252"), {}, "--encoding"),
        (b"PK\3\4", {}, "workbook"),
        ("1 1:2 3:4\n", {}, "got libsvm text"),
        ("", {}, "no rows"),
        (HEADER, {}, "no rows"),
        (CLEAN, {"label": "z"}, 'no column is named "z"; the columns are "town"'),
        (CLEAN, {"label": "0"}, "must be 1 to 4"),
        (CLEAN, {"label": "y", "drop": ["y"]}, "two of"),
        ("x,x\n1,2\n", {"label": "x"}, "specify a 1-based index"),
    ],
)
def test_ambiguous_or_invalid_input_error_has_location_and_hint(to_libsvm, text, flags, message):
    with pytest.raises(SofiaError) as raised:
        to_libsvm(text, **flags)
    assert re.search(message, render_settings(raised.value.message, lambda name: "--" + name.replace("_", "-")))


@pytest.mark.parametrize(
    ("test", "rows", "log_message"),
    [
        ("y,price,Town,size\nb,7,Rio,2\n", "1 2:1 3:2 4:7\n", ""),
        ("town,size,price\nRio,2,7\n", "? 2:1 3:2 4:7\n", "every label is ?"),
        ("town,size,price,y\nOslo,,7,a\n", "0 3:2.25 4:7\n", '1 unseen, such as "Oslo"'),
        ("town,size,price,y\nRIO,2,7,b.\n", "1 2:1 3:2 4:7\n", ""),
        ("town,size,price,y\nRio,2,7,c\n", "2 2:1 3:2 4:7\n", "an extra class"),
        ("town,size,note,price,y\nRio,2,?,7,b\n", "1 2:1 3:2 4:7\n", '"note"'),
        ('town,size,price,y\nRio,2,"1,234",b\n', "1 2:1 3:2 4:1234\n", ""),
        ("Rio,2,7,b\n", "1 2:1 3:2 4:7\n", ""),
        ("Rio,2,7\n", "? 2:1 3:2 4:7\n", "the label is absent"),
        ("town,size,price,y\n", "", ""),
    ],
)
def test_schema_gives_test_file_the_training_features(to_libsvm, tmp_path, caplog, test, rows, log_message):
    caplog.set_level(logging.INFO, "sofia_py")
    to_libsvm("town,size,price,y\nBonn,1.5,3,a\nRio,3,4,b\n", label="y")
    (tmp_path / "schema").write_bytes(serialise_schema(to_libsvm.schema))
    caplog.clear()
    assert to_libsvm(test, schema=load_schema(str(tmp_path / "schema"))) == rows
    assert log_message in caplog.text


def test_schema_rejects_incompatible_files_and_flags(to_libsvm):
    to_libsvm(CLEAN, label="y")
    schema = to_libsvm.schema
    for text, message in ("town,size\na,1\n", '"price"'), ("a,1\n", "by position"), ("a,1,2%,1\n", "a unit"):
        with pytest.raises(SofiaError, match=message):
            to_libsvm(text, schema=schema)
    with pytest.raises(SofiaError, match=':2: "€3"'):
        to_libsvm("a,1,$2,1\na,1,€3,1\n", schema=schema, header=False)
    validate_schema_flags(schema, TableSettings(label="4", drop=["unknown"], categorical=["town"]), "file")
    for flags in {"label": "size"}, {"drop": ["size"]}, {"categorical": ["size"]}, {"fill": 1.0}:
        with pytest.raises(SettingError, match="differs"):
            validate_schema_flags(schema, TableSettings(**flags), "file")


def test_schema_date_order_applies_only_to_ambiguous_dates(to_libsvm):
    to_libsvm("d\n13/01/1970\n")
    assert to_libsvm("d\n02/01/1970\n", schema=to_libsvm.schema) == "? 1:1\n"
    assert to_libsvm("d\n02/01/1970\n01/13/1970\n", schema=to_libsvm.schema) == "? 1:31\n? 1:12\n"


def test_corrupt_schema_file_raises_error(to_libsvm, tmp_path):
    to_libsvm(CLEAN)
    valid = json.loads(serialise_schema(to_libsvm.schema))
    columns = [{"name": 3}], [{"name": "x", "fill": "1 2:3"}], [{"name": "x", "kind": "?"}], 7
    corrupt = [[], {}, valid | {"version": 5}, valid | {"missing": 1}, *(valid | {"columns": c} for c in columns)]
    for text in [CLEAN, *map(json.dumps, corrupt)]:
        (tmp_path / "schema").write_text(text)
        with pytest.raises(SofiaError, match="schema"):
            load_schema(str(tmp_path / "schema"))


def test_layout_is_detected_per_input_file(to_libsvm):
    assert to_libsvm("x,c\n1.5,a\n", "", "c;x\nb;2,5\n") == "? 1:1.5 2:1\n? 1:2.5 3:1\n"


def test_category_count_and_line_length_limits_raise_errors(to_libsvm, monkeypatch):
    monkeypatch.setattr(heuristics, "MAX_CATEGORIES", 40)
    names = "name,x\n" + "".join(f"n{n},1\n" for n in range(50))
    with pytest.raises(SofiaError, match=r"more than 40 distinct values; pass id"):
        to_libsvm(names)
    assert to_libsvm(names, categorical=["name"]).count("51:1") == 50
    monkeypatch.setattr(csv_layout, "MAX_LINE_CHARACTERS", 1 << 17)
    with pytest.raises(SofiaError, match=":2: the line length exceeds"):
        to_libsvm("x\n" + "1," * (1 << 17))


@pytest.mark.parametrize(
    ("cell", "expected"),
    [
        ("1,23,456.5", ("123456.5", "")),
        ("1'234", ("1234", "")),
        ("($1,234.00)", ("-1234.00", "$")),
        ("１２", ("12", "")),
        ("1970-01-02T06:00+06:00", ("1", DATE)),
        ("#N/A", ("", MISSING)),
        *((text, ("", TEXT)) for text in ("1,23", "0,123", "1 2", "10²", "--1", "65+", "(1", "1.2.3", "1-a")),
    ],
)
def test_parse_cell_returns_number_and_cell_type(cell, expected):
    assert CellParser().parse_cell(cell) == expected


@settings(max_examples=40)
@given(
    st.lists(st.tuples(st.floats(-1e9, 1e9), st.text("ab,;\t\"\n'", max_size=6)), min_size=1, max_size=30),
    st.sampled_from(",;\t"),
)
def test_csv_module_output_round_trips(to_libsvm, rows, delimiter):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows([("y", "x", "id"), *((1.5, *row) for row in rows)])
    output = to_libsvm(text.getvalue(), label="y", id="id")
    features = load_svmlight_file(io.BytesIO(output.encode()), n_features=1, zero_based=False)[0]
    assert features.toarray()[:, 0].tolist() == [value for value, _ in rows]
    assert [line.partition("#")[2].split() for line in output.splitlines()] == [t.split() for _, t in rows]


@settings(max_examples=300)
@given(st.text('12.,;"a \n\r-e%#\t(\0', max_size=40), st.booleans())
def test_arbitrary_text_gives_valid_rows_or_one_line_error(to_libsvm, text, header):
    try:
        output = to_libsvm(text, header=header or None)
    except SofiaError as error:
        assert "\n" not in str(error)
    else:
        features = load_svmlight_file(io.BytesIO(output.replace("?", "0").encode()), n_features=99)[0]
        assert features.shape[0] == output.count("\n") and np.isfinite(features.data).all()


@pytest.mark.parametrize(
    ("name", "label", "header"), [("abalone.csv", 8, None), ("housing.csv", "median_house_value", 0)]
)
def test_public_files_agree_with_pandas(to_libsvm, public_data_directory, name, label, header):
    import pandas as pd

    path = public_data_directory / "dialects" / name
    frame = pd.read_csv(path, header=header)
    labels = frame.pop(label)
    parts = [
        column.fillna(column.mean()) if column.dtype.kind == "f" else pd.get_dummies(column)
        for _, column in frame.items()
    ]
    output = to_libsvm(path.read_bytes(), label="9")
    features, read_labels = load_svmlight_file(io.BytesIO(output.encode()))
    np.testing.assert_allclose(features.toarray(), pd.concat(parts, axis=1).to_numpy(float), rtol=1e-8)
    np.testing.assert_array_equal(read_labels, labels)
