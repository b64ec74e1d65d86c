"""Files as people save them give the clean file's result, and damaged ones a message."""

import codecs
import contextlib
import csv
import io
import json
import pickle
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import HealthCheck, assume, given, settings
from hypothesis import strategies as st

from tests.workloads.making import prepare, write_colour_model, write_picture
from trtfleet.records.campaign import load_campaign
from trtfleet.records.data_spec import DataSpec
from trtfleet.records.errors import InputError
from trtfleet.records.settings import read_toml
from trtfleet.records.text_files import decode_text, read_text
from trtfleet.workloads.data.boxes import read_yolo_file
from trtfleet.workloads.data.layouts import open_dataset

FUZZ = settings(
    max_examples=100,
    deadline=None,
    derandomize=True,
    database=None,
    suppress_health_check=list(HealthCheck),
)
TEXTS = "text,label\ngood film,1\ncafé noir,0\n"
CAMPAIGN = "[[models]]\nsource = 'model.onnx'\n\n[space]\nprecision = ['fp16']\n"


def read_texts(file):
    dataset = open_dataset(DataSpec(path=file), "evaluation", (), file.parent)
    return list(dataset.read(range(dataset.count))), dataset.labels.tolist()


@pytest.mark.parametrize(
    "content",
    [
        codecs.BOM_UTF8 + TEXTS.replace("\n", "\r\n").encode(),
        TEXTS.replace(",", "\t").encode("utf-16"),
        TEXTS.replace("\n", "\r\n").encode("cp1252"),
        TEXTS.replace("\n", "\r").encode(),
        TEXTS.replace(",", ";").encode(),
        ("sep=|\n" + TEXTS.replace(",", "|")).encode(),
        TEXTS.replace("text,label", " TEXT , Label ").encode(),
        TEXTS.replace("\n", "\n\n,\n").encode(),
        ("Reviews, 2026\n\n" + TEXTS).encode(),
        TEXTS.replace("\n", ",,\n").encode(),
        TEXTS.replace("1", "1.0").encode(),
        TEXTS.replace("1", "1.000000000000000000e+00").encode(),
        '"label","text"\n"1","good film"\n"0","café noir"'.encode(),
    ],
)
def test_a_text_table_however_it_was_saved(tmp_path, content):
    (tmp_path / "texts.csv").write_bytes(content)
    assert read_texts(tmp_path / "texts.csv") == ([("good film",), ("café noir",)], [1, 0])


def as_read(text):
    return text.replace("\r\n", "\n").replace("\r", "\n")


# Short, messy, or as good in Windows-1252 as in UTF-8: what a detector might get wrong.
AWKWARD = st.text("aÃÂ©é€°±µ§ ,;\r\n\x01\x1b") | st.sampled_from(
    ["", "é", "°", "Ã©", "+/v8", "# coding: cp1252\né", "a" * 5000 + "é"]
)


@settings(FUZZ, max_examples=1000)
@given(
    AWKWARD | st.text(st.characters(codec="utf-8", exclude_characters="\0\ufeff")),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16-le", "utf-16-be"]),
)
def test_unicode_is_never_taken_for_anything_else(text, encoding):
    mark = "\ufeff" if "16" in encoding else ""
    assert decode_text((mark + text).encode(encoding), Path("a")) == as_read(text)


@FUZZ
@given(st.text("ab ,;\r\néñü€°\u2019"), st.sampled_from(["é", "€", "é" + "a" * 5000]))
def test_windows_1252_is_read_with_a_warning(caplog, text, end):
    caplog.clear()
    assert decode_text(f"{text} {end}".encode("cp1252"), Path("a")) == as_read(f"{text} {end}")
    assert "a is read as Windows-1252" in caplog.text


@pytest.mark.parametrize("content", [b"a\0b", b"a\x81b", TEXTS.encode("utf-16")[:-1]])
def test_what_is_no_text_is_refused(content):
    with pytest.raises(InputError, match="Save it as UTF-8"):
        decode_text(content, Path("a"))


def test_json_lines_with_pairs_of_sentences(tmp_path):
    record = json.dumps({"Premise": "a", "Hypothesis": "b", "Label": 2})
    (tmp_path / "texts.JSONL").write_bytes(f"\ufeff{record}\r\n\r\n{record}".encode())
    assert read_texts(tmp_path / "texts.JSONL") == ([("a", "b")] * 2, [2, 2])


def test_a_tsv_with_no_quoting_keeps_its_stray_quotes(tmp_path):
    (tmp_path / "texts.tsv").write_text('sentence\tlabel\n"so good\t1\nnot so"\t0\n')
    assert read_texts(tmp_path / "texts.tsv") == ([('"so good',), ('not so"',)], [1, 0])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"text,label\ngood, very good,1\n", "line 2: 3 values under a header of 2"),
        (b'text,label\n"good,1\nbad,0\n', "line 2: .*Close the quote"),
        (b"text,label\ngood,1\nbad,\n", "line 3: the label is missing"),
        (b"text,label\ngood,1\nbad,#N/A\n", "line 3: the label is '#N/A', among numbers"),
        (b"good film,1\nbad film,0\n", "Add a header"),
        (b"text,Text,label\na,b,1\n", "two columns are called 'text'"),
        (b"\n\n", "is empty"),
    ],
)
def test_an_ambiguous_table_gets_a_message(tmp_path, content, message):
    (tmp_path / "texts.csv").write_bytes(content)
    with pytest.raises(InputError, match=message):
        read_texts(tmp_path / "texts.csv")


@FUZZ
@given(
    st.lists(st.text('ab ,;|"\n\té', min_size=1).map(str.strip).filter(bool), min_size=1),
    st.sampled_from(",;|\t"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_what_a_csv_writer_wrote_is_read_back(tmp_path, texts, separator, quoting):
    # Such a cell can read just as well as two rows of a TSV that has no quoting.
    assume(not (separator == "\t" and any("\t" in text and "\n" in text for text in texts)))
    with (tmp_path / "texts.csv").open("w", newline="") as file:
        rows = [("text", "label"), *((text, 1) for text in texts)]
        csv.writer(file, delimiter=separator, quoting=quoting).writerows(rows)
    assert read_texts(tmp_path / "texts.csv") == ([(text,) for text in texts], [1] * len(texts))


@pytest.mark.parametrize(
    "line",
    [
        "1 .5 .5 .2 .4",
        "\ufeff1\t0,5\t0,5\t0,2\t0,4\r\n\r\n",
        "1,0.5,0.5,0.2,0.4",
        "1 .4 .3 .6 .3 .5 .7",
    ],
)
def test_yolo_labels_however_they_were_saved(tmp_path, line):
    (tmp_path / "a.txt").write_bytes(line.encode())
    np.testing.assert_allclose(read_yolo_file(tmp_path / "a.txt"), [[0.4, 0.3, 0.6, 0.7, 1, 0]])


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_campaign_saved_on_windows(tmp_path, encoding):
    write_colour_model(tmp_path)
    (tmp_path / "c.toml").write_bytes(CAMPAIGN.replace("\n", "\r\n").encode(encoding))
    assert load_campaign(tmp_path / "c.toml").space.precision == ["fp16"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CAMPAIGN.replace("precision", "PRECISION"), "Did you mean 'precision'"),
        (CAMPAIGN.replace("'model.onnx'", '"C:\\models\\a.onnx"'), "single quotes"),
        (CAMPAIGN.replace("'fp16'", "\u201cfp16\u201d"), "straight quotes"),
        (CAMPAIGN + "sparsity = True\n", "lower case"),
        ("a = " + "[" * 200 + "]" * 200, "limit of 100 levels"),
        ("a = " + "[" * 100_000, "limit of 100 levels"),
        ("a." * 1_000_000 + "a = 1", "limit of 100 levels"),
        ("#" * (17 << 20), "limit of 16 MiB"),
    ],
    ids=range(8),
)
def test_a_faulty_campaign_gets_a_message(tmp_path, text, message):
    write_colour_model(tmp_path)
    (tmp_path / "c.toml").write_text(text)
    with pytest.raises(InputError, match=message):
        load_campaign(tmp_path / "c.toml")


def test_one_fault_is_one_line(tmp_path):
    (tmp_path / "c.toml").write_text(CAMPAIGN.replace("['fp16']", "[]"))
    with pytest.raises(InputError) as raised:
        load_campaign(tmp_path / "c.toml")
    missing, empty = str(raised.value).splitlines()
    assert "model.onnx does not exist" in missing and "precision is empty" in empty


def test_deep_json_is_refused(tmp_path):
    (tmp_path / "texts.jsonl").write_text('{"text": ' + "[" * 1_000_000)
    with pytest.raises(InputError, match="nests too deeply"):
        read_texts(tmp_path / "texts.jsonl")


def damaged(content):
    """`content` with a few spans cut out or replaced."""
    pieces = st.binary(max_size=3) | st.sampled_from(
        [b'"', b",", b"\n", b"[", b"{}", b"-1", b"1e999", b"null", b"nan", b"9" * 30]
    )
    edits = st.tuples(st.integers(0, len(content)), st.integers(0, 6), pieces)

    def apply(chosen):
        result = content
        for start, length, piece in chosen:
            result = result[:start] + piece + result[start + length :]
        return result

    return st.lists(edits, min_size=1, max_size=3).map(apply)


def saved(write):
    write(stream := io.BytesIO())
    return stream.getvalue()


@pytest.fixture(scope="module")
def sound_files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fuzz")
    write_colour_model(folder, (2, 2))
    write_picture(folder / "photos/a.png", "red")
    picture, x = (folder / "photos/a.png").read_bytes(), np.ones((2, 3, 2, 2), np.uint8)
    coco = {
        "images": [{"id": 1, "file_name": "a.png", "width": 12, "height": 10}],
        "annotations": [{"image_id": 1, "category_id": 1, "bbox": [1, 1, 2, 2], "iscrowd": 0}],
        "categories": [{"id": 1, "name": "a"}],
    }
    table = pa.table({"image": [{"bytes": picture, "path": "a"}], "label": [0]})
    return folder, {
        "model.onnx": (folder / "model.onnx").read_bytes(),
        "c.toml": CAMPAIGN.encode(),
        "texts.csv": TEXTS.encode(),
        "texts.jsonl": b'{"text": "a", "label": 1}\n{"text": "b", "label": 0}\n',
        "labels.csv": b"file,label\na.png,0\n",
        "coco.json": json.dumps(coco).encode(),
        "yolo.txt": b"1 0.5 0.5 0.2 0.4\n",
        "one/a.png": picture,
        "x.npy": saved(lambda to: np.save(to, x)),
        "x.npz": saved(lambda to: np.savez_compressed(to, x=x, labels=[0, 1])),
        "x.parquet": saved(lambda to: pq.write_table(table, to)),
        "test_batch": pickle.dumps({b"labels": [1], b"data": np.ones((1, 3072), np.uint8)}, 4),
    }


READERS = {
    "model.onnx": lambda file: prepare(file.parent.parent, source=str(file)),
    "c.toml": read_toml,
    "texts.csv": lambda file: open_dataset(DataSpec(path=file), "evaluation", (), file.parent),
    "labels.csv": lambda file: prepare(
        file.parent.parent, evaluation={"path": "photos", "labels": file}
    ),
    "yolo.txt": read_yolo_file,
    "coco.json": lambda file: open_dataset(
        DataSpec(path=file.parent.parent / "photos", labels=file), "evaluation", (), file.parent
    ),
    "one/a.png": lambda file: prepare(file.parents[2], evaluation=file.parent),
    **dict.fromkeys(
        ("x.npy", "x.npz", "x.parquet", "test_batch"),
        lambda file: prepare(file.parent.parent, evaluation=file),
    ),
}
READERS["texts.jsonl"] = READERS["texts.csv"]


@pytest.mark.filterwarnings("ignore:Reading `.npy`")
@pytest.mark.parametrize("name", READERS)
@FUZZ
@given(data=st.data())
def test_a_damaged_file_is_read_or_refused_and_never_crashes(sound_files, name, data):
    folder, contents = sound_files
    file = folder / "damaged" / name
    if not file.exists():
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(contents[name])
        READERS[name](file)  # The sound one must be read, or the fuzzing would show nothing.
    file.write_bytes(data.draw(damaged(contents[name])))
    with contextlib.suppress(InputError):
        READERS[name](file)


@pytest.mark.parametrize(
    "content",
    ['{"a": 1}'.encode(name) for name in ("utf-16-le", "utf-16-be", "utf-32", "utf-16")]
    + [b'{"a": 1}\n\x81\x00\xff'],
)
def test_a_tools_output_opens_whatever_its_bytes(tmp_path, content):
    (tmp_path / "build.log").write_bytes(content)
    assert read_text(tmp_path / "build.log", is_from_tool=True).split("\n")[0] == '{"a": 1}'
