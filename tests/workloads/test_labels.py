"""Labels and raw pixels give the clean file's result, or the run says why not."""

import io
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from tests.workloads.making import (
    COLOURS,
    node,
    prepare,
    samples,
    write_colour_model,
    write_identity,
    write_model,
    write_picture,
)
from trtfleet.records.data_spec import DataSpec
from trtfleet.records.errors import InputError
from trtfleet.records.model_spec import ModelSpec
from trtfleet.records.settings import validate
from trtfleet.records.workload import BATCH, TensorSpec
from trtfleet.workloads.data.decoding import content_hash, decode
from trtfleet.workloads.data.layouts import open_dataset
from trtfleet.workloads.model_defaults import ModelDefaults
from trtfleet.workloads.splits import split_data

LABELS = np.array([0, 1, 2, 2, 0, 1, 1, 0, 0, 2, 1, 2])
PIXELS = np.array(list(COLOURS.values()), np.uint8)[LABELS, None, None].repeat(8, 1).repeat(8, 2)
NCHW = PIXELS.transpose(0, 3, 1, 2)
X = NCHW / np.float32(127.5) - 1
HALVES = {"mean": 0.5, "std": 0.5}


@pytest.fixture
def folder(tmp_path):
    write_colour_model(tmp_path)
    np.save(tmp_path / "labels.npy", LABELS)
    return tmp_path


def top1(folder, evaluation, **keys):
    workload = prepare(folder, evaluation=evaluation, **keys)
    assert workload.metric == "top1"
    return workload.reference_accuracy, len(samples(workload.evaluation))


def write_pictures(folder, name="{}.png".format):
    for number, label in enumerate(LABELS):
        write_picture(folder / "photos" / name(number), list(COLOURS)[label])


def write_factory(folder, returned):
    (folder / "mine.py").write_text(
        "import numpy as np\nfrom PIL import Image\ndef data():\n"
        f"    x, y = np.array({NCHW.tolist()}, np.uint8), {LABELS.tolist()}\n"
        f"    return {returned}\n"
    )


def encoded(pixels):
    Image.fromarray(pixels).save(stream := io.BytesIO(), "PNG")
    return stream.getvalue()


@pytest.mark.parametrize("key", ["Labels", "LABEL", "Y", "targets", "y_true"])
def test_a_label_key_in_any_spelling(folder, key):
    np.savez(folder / "data.npz", pictures=X, **{key: LABELS})
    write_factory(folder, f"{{'image': x, {key!r}: y}}")
    pq.write_table(pa.table({"image": map(encoded, PIXELS), key: LABELS}), folder / "a.parquet")
    for data in ("data.npz", "mine:data", "a.parquet"):
        assert top1(folder, data) == (1, 12)


def test_what_is_neither_input_nor_labels_is_named_and_can_be_chosen(folder, caplog):
    np.savez(folder / "data.npz", image=X, answer=LABELS)
    write_factory(folder, "{'image': x, 'answer': y}")
    table = pa.table({"image": map(encoded, PIXELS), "answer": LABELS})
    pq.write_table(table, folder / "a.parquet")
    for data in ({"path": "data.npz"}, {"factory": "mine:data"}, {"path": "a.parquet"}):
        caplog.clear()
        assert prepare(folder, evaluation=data, calibration_samples=2).metric == "top1_agreement"
        assert sum("answer" in it and "label_column" in it for it in caplog.messages) == 1
        assert top1(folder, {**data, "label_column": "answer"}) == (1, 12)


def test_two_keys_that_could_be_the_labels_are_refused(folder):
    np.savez(folder / "data.npz", image=X, Labels=LABELS, targets=LABELS)
    with pytest.raises(InputError, match="each of Labels, targets could be"):
        prepare(folder, evaluation="data.npz")


def test_a_label_array_labels_a_factory(folder):
    write_factory(folder, "x")
    assert top1(folder, {"factory": "mine:data", "labels": "labels.npy", "limit": 9}) == (1, 9)


def test_labels_from_1_to_the_count_of_classes_are_shifted_on_every_run(folder, caplog):
    np.savez(folder / "data.npz", image=X, labels=LABELS + 1)
    for _ in range(2):
        caplog.clear()
        assert top1(folder, "data.npz") == (1, 12)
        assert caplog.text.count("labels run from 1 to 3") == 1


def test_first_label_mends_labels_that_stay_in_range(folder):
    kept = LABELS < 2
    np.savez(folder / "data.npz", image=X[kept], labels=(LABELS[kept] + 1).astype(np.uint8))
    assert top1(folder, "data.npz") == (0, 8)
    assert top1(folder, {"path": "data.npz", "first_label": 1}) == (1, 8)
    assert "first_label" not in DataSpec(path=folder).model_dump()


@pytest.mark.parametrize(
    "pixels", [NCHW, PIXELS, PIXELS.astype(np.int64), NCHW.astype(np.float32)], ids=range(4)
)
@pytest.mark.parametrize("size", [(8, 8), ("h", "w")])
def test_raw_pixels_are_preprocessed_as_pictures_are(folder, pixels, size):
    write_colour_model(folder, size)
    np.save(folder / "x.npy", pixels)
    found = prepare(folder, evaluation="x.npy", images=HALVES)
    np.testing.assert_allclose(samples(found.evaluation), X, atol=1e-6)


def test_raw_pixels_are_resized_and_fed_beside_other_inputs(tmp_path):
    nodes = [node("Mul", ["image", "gain"], ["y"])]
    inputs = {"image": ["n", 6, 6, 1], "gain": ["n", 1, 1, 1]}
    write_model(tmp_path, nodes, inputs, {"y": ["n", 6, 6, 1]})
    grey, gain = np.full((2, 8, 8), 51, np.uint8), np.full((2, 1, 1, 1), 7)
    np.savez(tmp_path / "data.npz", image=grey, gain=gain)
    found = prepare(tmp_path, evaluation="data.npz", images=HALVES).evaluation
    np.testing.assert_allclose(samples(found), np.full((2, 6, 6, 1), -0.6), atol=1e-6)
    np.testing.assert_array_equal(samples(found, 1), gain)


def test_pixels_that_were_cached_as_they_are_get_preprocessed_later(folder, caplog):
    np.save(folder / "x.npy", NCHW)
    assert samples(prepare(folder, evaluation="x.npy").evaluation).max() == 250
    assert "go into the model as they are" in caplog.text
    assert samples(prepare(folder, evaluation="x.npy", images=HALVES).evaluation).max() < 1


def test_images_is_never_ignored_in_silence(folder, caplog):
    np.save(folder / "x.npy", X)
    found = prepare(folder, evaluation="x.npy", images=HALVES)
    np.testing.assert_array_equal(samples(found.evaluation), X)
    assert "x.npy: `images` is not applied" in caplog.text
    cast = [node("Cast", ["x"], ["y"], to=1)]
    write_model(folder, cast, {"x": (2, ["n", 8, 8, 3])}, {"y": ["n", 8, 8, 3]})
    write_pictures(folder)
    prepare(folder, evaluation="photos", images=HALVES)
    assert "not applied: the model takes uint8" in caplog.text


@pytest.mark.parametrize(
    "name",
    [
        "{}.png".format,
        "img_{}.png".format,
        "{:03}.png".format,
        lambda n: f"frame{n}.{'jpg' if n % 2 else 'png'}",
        lambda n: f"part{n // 2 * 3}/{n % 2}.png",
        lambda n: f"{'ab'[n // 11]}/{n % 11}.png",
        lambda n: f"{n}_{'lkjihgfedcba'[n]}.png",
    ],
)
def test_numbered_files_pair_with_an_array_in_natural_order(folder, name):
    write_pictures(folder, name)
    assert top1(folder, {"path": "photos", "labels": "labels.npy"}) == (1, 12)


@pytest.mark.parametrize(
    "name", [lambda n: f"{'ab'[n % 2]}_{n}.png", lambda n: f"{n // 2 * 2}.{('png', 'jpg')[n % 2]}"]
)
def test_files_numbered_in_two_ways_are_refused(folder, name):
    write_pictures(folder, name)
    with pytest.raises(InputError, match="numbered in more than one way"):
        top1(folder, {"path": "photos", "labels": "labels.npy"})


def test_numbered_shards_pair_with_an_array_in_natural_order(folder):
    (folder / "set").mkdir()
    for number, pixels in enumerate(PIXELS):
        pq.write_table(pa.table({"image": [encoded(pixels)]}), folder / f"set/p{number}.parquet")
    assert top1(folder, {"path": "set", "labels": "labels.npy"}) == (1, 12)


@pytest.mark.parametrize(
    ("header", "line"),
    [
        ("", "{n},{label}"),
        ("", "{label};{n}"),
        ("", "{label}\t{n}.png"),
        ("", "{n},{name}"),
        ("", "{n}.png,{name}"),
        ("0,1\n", "{n},{label}"),
        ("photo,species\n", "{n},{label}"),
    ],
)
def test_a_label_table_loses_no_row_with_or_without_a_header(folder, header, line):
    write_pictures(folder)
    names = ["n", "y", "maybe"]
    rows = (line.format(n=n, label=it, name=names[it]) for n, it in enumerate(LABELS))
    (folder / "t.csv").write_text(header + "\n".join(rows))
    assert top1(folder, {"path": "photos", "labels": "t.csv"}, classes=names) == (1, 12)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("99,0\n1,1\n", "line 1: .* has no image '99'"),
        ("0\n1\n2\n", "no header, and not two columns"),
        ("0.png,0,val\n1.png,1,val\n", "no header, and not two columns"),
        ("a,a\n0.png,0\n", "which of a, a hold the file"),
    ],
)
def test_an_unclear_label_table_is_refused(folder, text, message):
    write_pictures(folder)
    (folder / "t.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        top1(folder, {"path": "photos", "labels": "t.csv"})


def test_texts_whose_label_looks_like_a_header_are_refused(tmp_path):
    (tmp_path / "t.csv").write_text("dull,n\nfine,y\ngood,y\n")
    with pytest.raises(InputError, match="'y' is a label, not a header"):
        open_dataset(DataSpec(path=tmp_path / "t.csv"), "evaluation", (), tmp_path)


def test_images_and_labels_without_a_partner_are_counted(folder, caplog):
    write_pictures(folder)
    (folder / "t.csv").write_text("file,label\n0.png,0\n1.png,1\n")
    assert top1(folder, {"path": "photos", "labels": "t.csv"}) == (1, 2)
    assert "no label for 10 of the 12 images" in caplog.text
    coco = {"images": [{"id": 0, "file_name": "0.png"}], "annotations": [], "categories": []}
    (folder / "coco.json").write_text(json.dumps(coco))
    (folder / "yolo").mkdir()
    for stem in ("0", "gone", "classes"):
        (folder / f"yolo/{stem}.txt").write_text("")
    by_coco, by_yolo = (
        open_dataset(DataSpec(path=folder / "photos", labels=folder / it), "evaluation", (), folder)
        for it in ("coco.json", "yolo")
    )
    assert "no label for 11 of the 12" in by_coco.notes[0]
    assert "no file for 11 of the 12" in by_yolo.notes[0] and "(gone)" in by_yolo.notes[1]


def test_a_label_file_that_lies_unread_among_the_images_is_named(folder, caplog):
    write_pictures(folder)
    np.save(folder / "photos/truth.npy", LABELS)
    prepare(folder, evaluation="photos")
    assert "If truth.npy holds them" in caplog.text


def test_an_input_may_be_called_as_labels_are(tmp_path):
    write_identity(tmp_path, 3)
    np.savez(tmp_path / "data.npz", target=np.eye(3))
    assert prepare(tmp_path, evaluation="data.npz").metric == "top1_agreement"


def hashes(folder, layout):
    """What a stored campaign is recognised by."""
    data, images = {"path": "photos"}, HALVES
    names = {
        "class folders": lambda n: f"{LABELS[n]}/{n}.png",
        "padded": "{:02}.png".format,
        "hashes": lambda n: f"{n * 2654435761 % 4096:03x}.png",
    }
    write_pictures(folder, names.get(layout, "{}.png".format))
    if layout in ("padded", "hashes"):
        data["labels"] = "labels.npy"
    elif layout in ("table", "headless"):
        rows = "".join(f"{n}.png,{label}\n" for n, label in enumerate(LABELS))
        (folder / "t.csv").write_text("file,label\n" * (layout == "table") + rows)
        data["labels"] = "t.csv"
    elif layout in ("floats", "bytes"):
        np.savez(folder / "a.npz", image=X if layout == "floats" else NCHW, y=LABELS, Label=-LABELS)
        data, images = {"path": "a.npz"}, HALVES if layout == "floats" else {}
    table = {"source": "model.onnx", "evaluation": data, "calibration": data["path"]}
    spec = validate(ModelSpec, {**table, "images": images}, folder / "campaign.toml")
    inputs = [TensorSpec("image", "float32", (BATCH, 3, 8, 8), 0)]
    return " ".join(
        f"{content_hash(decode(*part, spec, ModelDefaults(), inputs, {}))[:8]} "
        f"{part.labels_hash()[:8]}"
        for part in split_data(spec, inputs, 4, 0)
    )


# From commit 0d1cabb.
PINNED = {
    "unlabelled": "12ecb3fe e3b0c442 f8533c12 e3b0c442",
    "class folders": "2ab3b034 7ff7123d 3b15f922 a461e740",
    "table": "12ecb3fe d8f1fd3f f8533c12 09af5d22",
    "headless": "12ecb3fe d8f1fd3f f8533c12 09af5d22",
    "padded": "2ab3b034 7ff7123d b79cde15 187b6381",
    "hashes": "2260da8e 7ff7123d efbce04b 187b6381",
    "floats": "2ab3b034 7ff7123d b79cde15 187b6381",
    "bytes": "a522baa7 7ff7123d de8abb4a 187b6381",
}


@pytest.mark.parametrize("layout", PINNED)
def test_data_that_was_read_rightly_keeps_its_hashes(folder, layout):
    assert hashes(folder, layout) == PINNED[layout]


def test_a_table_of_empty_labels_that_is_found_is_told_of(folder, caplog):
    write_pictures(folder)
    rows = "".join(f"{number}.png,\n" for number in range(len(LABELS)))
    (folder / "photos/labels.csv").write_text(f"file,label\n{rows}")
    assert prepare(folder, evaluation="photos").metric == "top1_agreement"
    assert "labels.csv gives no image a label" in caplog.text
