import io
import json
import zipfile
from dataclasses import replace

import numpy as np
import pytest

from bench import fuzz
from sofia_py.features.dictionary import Dictionary
from sofia_py.features.feature_map import FeatureMap
from sofia_py.io.formats import npz
from sofia_py.io.paths import open_output
from sofia_py.model.files import load_model, save_model, write_centres
from sofia_py.model.model import StoredModel
from sofia_py.rows.columns import ModelColumns
from sofia_py.runtime.errors import SofiaError


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model"


def load_from_bytes(path, data):
    path.write_bytes(data)
    return load_model(str(path))


def make_centres_model(vectors, ids):
    return StoredModel(ModelColumns(np.array(ids, np.uint32)), (FeatureMap(Dictionary(np.array(vectors, np.float32))),))


def get_ids_and_vectors(model):
    return model.columns.ids.tolist(), model.get_single_dictionary().vectors.tolist()


def write_centres_file(model, path):
    with open_output(str(path)) as out:
        write_centres(model, out, str(path))
    return path.read_bytes()


@pytest.mark.parametrize("name", ["a.txt", "a.txt.gz", "a.libsvm", "a.libsvm.xz", "a.npz", "a.npz.zst"])
def test_centres_round_trip_exactly_after_file_is_renamed(tmp_path, path, name):
    model = make_centres_model([[0, 0, 0], [1 / 3, -1e-30, 0], [1e15, 2 / 7, 16777215]], [0, 2, 70000])
    assert get_ids_and_vectors(
        load_from_bytes(path, write_centres_file(model, tmp_path / name))
    ) == get_ids_and_vectors(model)


def test_text_formats_write_expected_bytes(tmp_path):
    model = make_centres_model([[1.5, 0], [0, -2]], [1, 3])
    assert write_centres_file(replace(model, dimensionality=5), tmp_path / "a") == b"0 1.5 0 0 0\n0 0 0 -2 0\n"
    assert write_centres_file(model, tmp_path / "a.libsvm") == b"0 1:1.5\n1 3:-2\n"


@pytest.mark.parametrize("name", ["model", "model.libsvm"])
@pytest.mark.parametrize(
    "text",
    [
        b"0 1.5 0 \n0 0 -2 \n",
        b"\xef\xbb\xbf0\t1.5\t0\r\n\r\n0  0  -2",
        b"0 1.5 0\r0 0 -2\r",
        b"# k: 2\n0.0e+00 1.500000000000000000e+00 -0 # first\n0 0 -2.\n",
        b"0 1:1.5\n1 2:-2\n",
        fuzz.write_to_bytes(np.save, np.array([[1.5, 0], [0, -2]])),
    ],
)
def test_centres_from_other_tools_are_loaded(tmp_path, name, text):
    assert get_ids_and_vectors(load_from_bytes(tmp_path / name, text)) == ([1, 2], [[1.5, 0], [0, -2]])


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "the model file is empty"),
        (b"# nothing\n", "the model file is empty"),
        (b"0 1 2\n0 1", "model:2: expected 3 values, got 2: the model is corrupt or truncated"),
        (b"0 1 2\n0 nan 2\n", 'model:2: "nan" is not a finite number'),
        (b"0 1e39\n", 'model:1: "1e39" is not a finite number'),
        (b"0 1e20\n", "exceeds the limit of 1e\\+15"),
        (b"0 1,5 2,5\n", 'model:1: "1,5" is not a finite number'),
        (b"0 1:1\n1 1:x\n", 'model:2: value "x"'),
        ("0 1 2\n".encode("utf-16"), "UTF-16"),
        (b"\x89PNG\r\n\x1a\n\0\0", "not a model"),
        (b"\x80\x04\x95\x10\0\0\0\0\0\0\0\x8c\x07sklearn:\x94.", "not a model"),
        (b"solver_type L2R_LR\nnr_class 2\n", "not a model"),
        (b'{"k": 3}', "not a model"),
        (fuzz.write_to_bytes(np.savez, centres=np.eye(2)), "not a sofia-py model"),
        (fuzz.write_to_bytes(np.savez, metadata=np.frombuffer(b"{}", "u1")), "not a sofia-py model"),
    ],
)
def test_corrupt_or_unrecognised_file_is_rejected(path, data, message):
    with pytest.raises(SofiaError, match=message):
        load_from_bytes(path, data)


def test_archive_round_trips_all_encoders_steps_and_heads(path):
    for model in fuzz.build_encoder_models() + fuzz.build_fitted_models():
        save_model(model, str(path))
        first, loaded = path.read_bytes(), load_model(str(path))
        assert fuzz.compute_model_outputs(loaded) == fuzz.compute_model_outputs(model)
        save_model(loaded, str(path))
        assert path.read_bytes() == first


def test_archive_has_documented_layout(path):
    save_model(make_centres_model([[1, 2]], [5, 4_000_000_000]), str(path))
    with np.load(path, allow_pickle=False) as arrays:
        metadata = json.loads(arrays["metadata"].tobytes())
        assert (metadata["format"], metadata["version"]) == ("sofia-py model", 4)
        assert arrays["model.columns.ids"].tolist() == [5, 4_000_000_000]
        assert arrays["model.maps.0.dictionary.vectors"].tolist() == [[1, 2]]
    assert path.stat().st_size < 2000


def test_archive_truncated_at_any_offset_is_rejected(path):
    data = write_centres_file(make_centres_model([[1, 2]], [1, 2]), path.with_suffix(".npz"))
    for size in range(2, len(data)):
        with pytest.raises(SofiaError, match="corrupt or truncated"):
            load_from_bytes(path, data[:size])


def edit_archive(path, model, key_path, value):
    """Return the bytes of the model's archive, with the array or metadata entry at `key_path` replaced."""
    save_model(model, str(path))
    with np.load(path) as loaded:
        arrays = dict(loaded)
    metadata = record = json.loads(arrays.pop("metadata").tobytes())
    if key_path in arrays:
        arrays[key_path] = value
    else:
        *parents, last = key_path.split(".")
        for key in parents:
            record = record[int(key) if key.isdigit() else key]
        record[last] = value
    return fuzz.write_to_bytes(np.savez, metadata=np.frombuffer(json.dumps(metadata).encode(), "u1"), **arrays)


@pytest.mark.parametrize(
    ("key_path", "value", "message"),
    [
        ("version", 5, "format version 5, newer than 4; upgrade"),
        ("model.maps.0.encoder.kind", "unheard-of", "from a newer sofia-py"),
        ("model.maps.0.novelty", 1, "from a newer sofia-py"),
        ("model.maps.0.encoder.gamma", "1", "corrupt"),
        ("model.maps.0.encoder.gamma", 10**400, "corrupt"),
        ("model.maps.0.threshold", float("inf"), "corrupt"),
        ("model.maps.0.top_k", 0, "corrupt"),
        ("model.maps.0.encoder", None, "has no encoder"),
        ("model.maps", [], "corrupt"),
        ("model.columns.ids", np.array([1, 2], np.uint32), "corrupt"),
        ("model.columns.ids", np.array([2, 1, 7], np.uint32), "corrupt"),
        ("model.maps.0.dictionary.vectors", np.ones((5, 4), np.float32), "corrupt"),
        ("model.maps.0.dictionary.vectors", np.ones((5, 3)), "corrupt"),
        ("model.maps.0.dictionary.vectors", np.full((5, 3), np.nan, np.float32), "corrupt"),
        ("model.maps.0.dictionary.vectors", np.array([print]), "expected a numeric array"),
        ("model.head.weights", np.ones((4, 1), np.float32), "corrupt"),
    ],
)
def test_invalid_archive_field_is_rejected_on_load(path, key_path, value, message):
    with pytest.raises(SofiaError, match=message):
        load_from_bytes(path, edit_archive(path, fuzz.build_encoder_models()[0], key_path, value))


@pytest.mark.parametrize(("key_path", "value"), [("method", "unheard-of"), ("training.nonzeros", "2")])
def test_invalid_training_metadata_fails_encoder_configuration(path, key_path, value):
    model = load_from_bytes(
        path, edit_archive(path, fuzz.build_encoder_models()[-2], f"model.maps.0.dictionary.{key_path}", value)
    )
    with pytest.raises(SofiaError, match="cannot be used with this model"):
        model.configure_encoder()


def test_oversized_archive_is_rejected_on_read_and_write(path, monkeypatch):
    out = io.BytesIO()
    with zipfile.ZipFile(out, "w", zipfile.ZIP_DEFLATED) as zipped:
        zipped.writestr("metadata.npy", bytes(5000))
    monkeypatch.setattr(npz, "MAX_ARCHIVE_BYTES", 4000)
    with pytest.raises(SofiaError, match="a model of 5000 bytes exceeds the limit of 4000"):
        load_from_bytes(path, out.getvalue())
    with pytest.raises(SofiaError, match="exceeds the limit of 4000"):
        save_model(make_centres_model(np.ones((500, 2)), [1, 2]), str(path))


def test_text_model_above_width_limit_is_not_written(path):
    with pytest.raises(SofiaError, match=r"200000001 columns exceeds the limit of 100000000; .*\.npz"):
        write_centres_file(make_centres_model([[1]], [200_000_000]), path)
