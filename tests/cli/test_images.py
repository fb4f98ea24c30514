import io

import numpy as np
import pytest
from PIL import Image
from sklearn.datasets import load_svmlight_file
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import LinearSVC

PIXELS = np.random.default_rng(0).integers(0, 256, (90, 20, 24, 3), np.uint8)


@pytest.fixture
def images(tmp_path):
    np.savez(tmp_path / "images.npz", images=PIXELS, labels=np.arange(90) % 3)
    np.save(tmp_path / "images.npy", PIXELS)
    np.savetxt(tmp_path / "centres", np.pad(np.random.default_rng(1).normal(size=(5, 12)), ((0, 0), (1, 0))))


def test_pooled_features_classify_digits(run_command, sample_directory, tmp_path):
    train, test = (sample_directory / f"digits.{part}.libsvm" for part in ("train", "test"))
    patches = run_command("sofia-images", "patches", train, "--shape", "8x8", "--size", 4, "--count", 5000).stdout
    assert load_svmlight_file(io.BytesIO(patches))[0].shape == (5000, 16)
    run_command("sofia-dict", "--method", "samples", "--k", 50, "--whiten", "-o", "dict", stdin=patches)
    for name, path in ("train.npy", train), ("test.npy", test):
        run_command(
            "sofia-images", "features", "dict", path, "--shape", "8x8", "--encoder", "soft-threshold", "-o", name
        )
    train, test = np.load(tmp_path / "train.npy"), np.load(tmp_path / "test.npy")
    assert train["features"].shape == (1297, 400)
    svm = make_pipeline(StandardScaler(), LinearSVC(C=0.01)).fit(train["features"], train["label"])
    assert svm.score(test["features"], test["label"]) > 0.96


def test_features_are_independent_of_output_format_pipes_and_threads(run_command, images, tmp_path):
    command = ("sofia-images", "features", "centres", "--encoder", "soft-threshold", "--grid", "1,3", "--pool", "max")
    text = run_command(*command, "images.npz", "--precision", 9, "--threads", 1).stdout
    run_command(*command, "images.npz", "-o", "out.npy", "--threads", 3)
    features, labels = load_svmlight_file(io.BytesIO(text), n_features=100, dtype="f4", zero_based=False)
    records = np.load(tmp_path / "out.npy")
    assert (records["features"] == features.toarray()).all() and (records["label"] == labels).all()
    piped = run_command(*command, "--precision", 9, stdin=(tmp_path / "images.npy").read_bytes()).stdout
    assert piped.splitlines() == [b"?" + line[1:] for line in text.splitlines()]


def test_sift_features_of_directory_have_labels_and_paths(run_command, tmp_path):
    for label, pixels in enumerate([PIXELS[0], PIXELS[1, :, :18, 0], np.vstack(PIXELS[:3])]):
        (tmp_path / f"set/class {label}").mkdir(parents=True)
        Image.fromarray(pixels).save(tmp_path / f"set/class {label}/1.jpg")
    run_command("sofia-images", "patches", "set", "--descriptor", "sift", "--count", 40, "-o", "patches.npy")
    np.testing.assert_allclose(np.linalg.norm(np.load(tmp_path / "patches.npy")["features"], axis=1), 1, atol=0.01)
    run_command("sofia-dict", "patches.npy", "--method", "samples", "--k", 8, "-o", "dict")
    lines = run_command("sofia-images", "features", "dict", "set", "--descriptor", "sift").out.splitlines()
    assert [(line[0], line.partition("# ")[2]) for line in lines] == [
        (f"{n}", f"set/class {n}/1.jpg") for n in range(3)
    ]


def test_classes_keep_their_labels_in_a_directory_that_lacks_one(run_command, run_failing_command, images, tmp_path):
    for directory in "train/ant", "train/bee", "test/bee", "other/cat":
        (tmp_path / directory).mkdir(parents=True)
        Image.fromarray(PIXELS[0]).save(tmp_path / directory / "1.png")
    features = "sofia-images", "features", "centres"
    assert [line[0] for line in run_command(*features, "train").out.splitlines()] == ["0", "1"]
    assert run_command(*features, "test").out[0] == "1"
    assert 'centres.classes: class "cat" is missing' in run_failing_command(*features, "other")
    assert run_command(*features, "other", "--classes", "other.txt").out[0] == "0"
    piped_model = {"stdin": (tmp_path / "centres").read_bytes(), "status": 2}
    assert "--classes is required" in run_failing_command("sofia-images", "features", "-", "test", **piped_model)


def test_errors_leave_existing_output_unchanged(run_command, run_failing_command, images, tmp_path):
    (tmp_path / "out").write_text("kept")
    (tmp_path / "bad.png").write_text("text")
    features = "sofia-images", "features", "centres"
    assert "bad.png: cannot decode" in run_failing_command(*features, "images.npy", "bad.png", "-o", "out")
    assert "absent: No such file" in run_failing_command("sofia-images", "patches", "absent", "-o", "out")
    assert "model expects 12" in run_failing_command(*features, "images.npy", "--descriptor", "sift", "-o", "out")
    assert "1,2,4" in run_failing_command(*features, "images.npy", "--grid", "0", status=2)
    assert "28x28" in run_failing_command(*features, "images.npy", "--shape", "8", status=2)
    assert "also an input" in run_failing_command(*features, "images.npz:images", "-o", "images.npz", status=2)
    assert (tmp_path / "out").read_text() == "kept"
    assert "patches" in run_command("sofia-images", status=2).err
