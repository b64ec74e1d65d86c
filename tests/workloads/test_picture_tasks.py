"""Segmentation and restoration, on models whose right figure is known; and data.yaml."""

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from sklearn.metrics import jaccard_score
from torchmetrics.functional.image import structural_similarity_index_measure

from testbed import task_data
from tests.workloads.making import INT64, node, prepare, scored, write_model
from trtfleet.records.data_spec import DataSpec
from trtfleet.records.errors import InputError
from trtfleet.records.model_spec import data_paths
from trtfleet.workloads.data.layouts import open_dataset

MASKS, TARGETS = ({"path": "pictures", "labels": name} for name in ("masks", "targets"))
RANDOM = np.random.default_rng


def write_identity(folder, side=16):
    """As a segmenter, its classes are red, green and blue."""
    shape = ["n", 3, side, side] if side else ["n", 3, "h", "w"]
    write_model(folder, [node("Identity", ["x"], ["y"])], {"x": shape}, {"y": shape})


def save(folder, arrays, palette=False):
    folder.mkdir(exist_ok=True)
    for number, array in enumerate(arrays):
        image = Image.fromarray(np.asarray(array, np.uint8))
        if palette:
            image.putpalette(RANDOM(0).bytes(768))
        image.save(folder / f"{number}.png")


@pytest.fixture
def masks(tmp_path):
    """Each picture shows its mask, as pure colours."""
    write_identity(tmp_path)
    masks = RANDOM(0).integers(0, 3, (5, 4, 4)).repeat(4, 1).repeat(4, 2)
    save(tmp_path / "pictures", 255 * np.eye(3)[masks])
    save(tmp_path / "masks", masks)
    return masks


@pytest.mark.parametrize("palette", [False, True])
def test_miou_is_over_all_pixels_but_the_ignored(tmp_path, masks, palette):
    true = np.where(
        RANDOM(1).random(masks.shape) < 0.2, RANDOM(2).choice([0, 255], masks.shape), masks
    )
    save(tmp_path / "masks", true, palette)
    workload, counted = prepare(tmp_path, evaluation=MASKS), true != 255
    expected = jaccard_score(true[counted], masks[counted], average="macro")
    assert (workload.metric, workload.reference_accuracy) == ("miou", pytest.approx(expected))
    worse = scored(workload, lambda it: {"y": np.roll(it["y"], 1, 3)}, precision="lossy").columns
    assert 0 < worse["accuracy_drop_low"] < worse["accuracy_drop"] < worse["accuracy_drop_high"]


@pytest.mark.parametrize("images", [{}, {"letterbox": True}, {"resize": 16, "crop": 16}])
def test_a_mask_follows_its_picture_however_that_is_fitted(tmp_path, masks, images):
    wide = np.zeros((3, 16, 32), int)
    wide[:, 8:, :12], wide[:, :, 20:] = 1, 2
    for name, arrays in (("wide", 255 * np.eye(3)[wide]), ("wide_masks", wide)):
        save(tmp_path / name, arrays)
    data = {"path": "wide", "labels": "wide_masks"}
    assert prepare(tmp_path, evaluation=data, images=images).reference_accuracy > 0.97


def test_a_graph_may_choose_the_classes_itself(tmp_path, masks):
    choose = node("ArgMax", ["x"], ["y"], axis=1, keepdims=0)
    write_model(tmp_path, [choose], {"x": ["n", 3, 16, 16]}, {"y": (INT64, ["n", 16, 16])})
    assert prepare(tmp_path, evaluation=MASKS).reference_accuracy == 1


@pytest.mark.parametrize("form", ["grey", "alpha", "jpeg"])
@pytest.mark.parametrize("last", ["Identity", "Mul", "Sub", "Greater"])
def test_black_and_white_masks_are_two_classes(tmp_path, form, last, caplog):
    """For probabilities, those that pass 1 by rounding, logits, and the class itself."""
    masks = np.zeros((3, 48, 48), np.uint8)
    masks[:, 11:30, 5:27] = 255
    save(tmp_path / "pictures", masks.clip(40)[..., None].repeat(3, 3))
    save(tmp_path / "masks", np.stack([0 * masks] * 3 + [masks], 3) if form == "alpha" else masks)
    for file in list((tmp_path / "masks").iterdir()) if form == "jpeg" else ():
        Image.open(file).save(file.with_suffix(".jpg"))
        file.unlink()
    nodes = [node("Gather", ["x", "first"], ["red"], axis=1)]
    nodes.append(node(last, ["red", "c"][: 1 if last == "Identity" else 2], ["y"]))
    weights = {"first": [0], "c": np.float32(1.0000001 if last == "Mul" else 0.5)}
    output = (9 if last == "Greater" else 1, ["n", 1, 48, 48])
    write_model(tmp_path, nodes, {"x": ["n", 3, 48, 48]}, {"y": output}, weights)
    workload = prepare(tmp_path, evaluation=MASKS)
    assert (workload.metric, workload.reference_accuracy) == ("miou", 1)
    assert "white is class 1" in caplog.text


def test_a_graph_may_draw_its_mask_in_black_and_white(tmp_path, masks):
    red = node("Gather", ["x", "first"], ["y"], axis=1)
    tensors = {"x": (2, ["n", 3, 16, 16])}, {"y": (2, ["n", 1, 16, 16])}  # Both uint8.
    write_model(tmp_path, [red], *tensors, {"first": [0]})
    save(tmp_path / "masks", 255 * (masks == 0))
    assert prepare(tmp_path, evaluation=MASKS).reference_accuracy == 1


def test_black_and_white_masks_do_not_fit_three_classes(tmp_path, masks):
    save(tmp_path / "masks", 255 * (masks > 0))
    with pytest.raises(InputError, match="black and white, and the model has 3 classes"):
        prepare(tmp_path, evaluation=MASKS)


def test_an_output_need_not_have_the_inputs_layout(tmp_path, masks):
    last = node("Transpose", ["x"], ["y"], perm=[0, 2, 3, 1])
    write_model(tmp_path, [last], {"x": ["n", 3, 16, 16]}, {"y": ["n", 16, 16, 3]})
    assert prepare(tmp_path, evaluation=MASKS).reference_accuracy == 1
    save(tmp_path / "targets", 255 * np.eye(3)[masks])
    assert prepare(tmp_path, evaluation=TARGETS, metric="psnr").reference_accuracy == 100


def test_masks_may_be_arrays_and_the_model_a_factory(tmp_path, masks):
    labels = np.where(np.eye(16, dtype=bool), 255, masks + 1).astype(np.uint8)
    np.savez(tmp_path / "a.npz", x=np.eye(3)[masks].transpose(0, 3, 1, 2), labels=labels)
    workload = prepare(tmp_path, evaluation={"path": "a.npz", "first_label": 1})
    assert (workload.metric, workload.reference_accuracy) == ("miou", 1)
    assert prepare(tmp_path, source="torch.nn:ReLU", evaluation=MASKS).reference_accuracy == 1


def test_masks_that_count_from_one_say_so(tmp_path, masks):
    save(tmp_path / "masks", masks + 1)
    with pytest.raises(InputError, match=r"0.png holds the class 3.* first_label = 1"):
        prepare(tmp_path, evaluation=MASKS)
    assert prepare(tmp_path, evaluation=MASKS | {"first_label": 1}).reference_accuracy == 1


def test_masks_in_another_class_order_are_near_chance(tmp_path, masks, caplog):
    save(tmp_path / "masks", (masks + 1) % 3)
    prepare(tmp_path, evaluation=MASKS)
    assert "NEAR CHANCE" in caplog.text


def test_pixel_agreement_needs_no_masks(tmp_path, masks):
    twice = node("Concat", ["x", "x"], ["y"], axis=1)
    write_model(tmp_path, [twice], {"x": ["n", 3, 16, 16]}, {"y": ["n", 6, 16, 16]})
    workload = prepare(tmp_path, evaluation="pictures")
    top_row = (np.arange(16) == 0)[:, None] * (np.arange(6) == 5)[:, None, None]
    score = scored(workload, lambda it: {"y": it["y"] + 9 * top_row})
    assert (workload.metric, score.columns["accuracy"]) == ("pixel_agreement", 15 / 16)


@pytest.mark.parametrize(
    ("spoiled", "message"),
    [
        (
            Image.new("L", (16, 12)),
            r"masks/2.png is 16×12, and must be 16×16 .*pictures/2.png. Save",
        ),
        (None, r"pictures/2.png has no mask in .*masks. Add one named 2.png"),
        (Image.new("RGB", (16, 16), "red"), r"masks/2.png is in colour.* palette or grey PNG"),
    ],
)
def test_a_mask_that_does_not_fit_is_named(tmp_path, masks, spoiled, message):
    file = tmp_path / "masks/2.png"
    spoiled.save(file) if spoiled else file.unlink()
    with pytest.raises(InputError, match=message):
        prepare(tmp_path, evaluation=MASKS)


def test_an_edited_mask_is_other_data(tmp_path, masks):
    before = prepare(tmp_path, evaluation=MASKS)
    save(tmp_path / "masks", [0 * masks[0]])
    after = prepare(tmp_path, evaluation=MASKS)
    assert after.data_hash != before.data_hash and after.reference_accuracy < 1


def test_a_hub_segmenter_has_its_pipelines_figure(tmp_path):
    torch.manual_seed(0)
    config = transformers.SegformerConfig(
        num_encoder_blocks=1,
        depths=[1],
        sr_ratios=[2],
        hidden_sizes=[8],
        decoder_hidden_size=8,
        initializer_range=1.0,
        id2label=dict(enumerate(task_data.SHAPES)),
    )
    transformers.SegformerForSemanticSegmentation(config).save_pretrained(tmp_path / "hub")
    processor = transformers.SegformerImageProcessor(size={"height": 32, "width": 32})
    processor.save_pretrained(tmp_path / "hub")
    task_data.write_shapes(tmp_path, count=4, size=(56, 40))
    pipeline = transformers.pipeline("image-segmentation", str(tmp_path / "hub"))
    true = np.stack([Image.open(tmp_path / f"masks/{n}.png") for n in range(4)])
    found = np.zeros_like(true)
    for number in range(4):
        for part in pipeline(str(tmp_path / f"noisy/{number}.png")):
            found[number][np.asarray(part["mask"]) > 0] = task_data.SHAPES.index(part["label"])
    workload = prepare(tmp_path, source="hf:hub", evaluation={"path": "noisy", "labels": "masks"})
    expected = jaccard_score(true[true != 255], found[true != 255], average="macro")
    assert len(np.unique(found)) > 1
    assert workload.reference_accuracy == pytest.approx(expected, abs=2e-3)


def write_off_by_five(folder, *sizes):
    """Each target is its picture, five levels lighter: 34.15 dB."""
    pictures = [RANDOM(0).integers(0, 250, (*size, 3)) for size in sizes]
    save(folder / "pictures", pictures)
    save(folder / "targets", [it + 5 for it in pictures])


@pytest.mark.parametrize("side", [16, None])
@pytest.mark.parametrize("images", [{}, {"mean": 0.5, "std": 0.25, "channels": "bgr"}])
def test_psnr_is_of_unresampled_pixels_and_no_padding(tmp_path, side, images, caplog):
    write_identity(tmp_path, side)
    write_off_by_five(tmp_path, (16, 16), (11, 14), (31, 13))
    workload = prepare(tmp_path, evaluation=TARGETS, images=images)
    assert (workload.metric, *workload.scale) == ("psnr", "dB", "higher")
    assert workload.reference_accuracy == pytest.approx(20 * np.log10(255 / 5), abs=1e-3)
    assert "1 pictures are larger than its input of 16×16" in caplog.text


def test_super_resolution_needs_targets_at_its_scale(tmp_path):
    double = node("Resize", ["x", "", "scales"], ["y"], mode="nearest")
    scales = {"scales": np.array([1, 1, 2, 2], np.float32)}
    write_model(tmp_path, [double], {"x": ["n", 3, 16, 16]}, {"y": ["n", 3, 32, 32]}, scales)
    write_off_by_five(tmp_path, (16, 16), (21, 12))
    with pytest.raises(InputError, match=r"targets/0.png is 16×16, and must be 32×32"):
        prepare(tmp_path, evaluation=TARGETS)
    for file in (tmp_path / "targets").iterdir():
        Image.fromarray(np.asarray(Image.open(file)).repeat(2, 0).repeat(2, 1)).save(file)
    workload = prepare(tmp_path, evaluation=TARGETS)
    assert workload.reference_accuracy == pytest.approx(34.151, abs=1e-3)
    (tmp_path / "targets/1.png").unlink()
    with pytest.raises(InputError, match=r"pictures/1.png has no target in .* Add one named 1.png"):
        prepare(tmp_path, evaluation=TARGETS)


def test_an_output_in_another_range_is_noticed_and_can_be_set(tmp_path, caplog):
    shape, scale = ["n", 3, 16, 16], {"white": np.float32(255)}
    write_model(tmp_path, [node("Mul", ["x", "white"], ["y"])], {"x": shape}, {"y": shape}, scale)
    write_off_by_five(tmp_path, (16, 16), (16, 16))
    prepare(tmp_path, evaluation=TARGETS)
    assert "NEAR CHANCE" in caplog.text and "output_range" in caplog.text
    workload = prepare(tmp_path, evaluation=TARGETS, output_range=[0, 255])
    assert workload.reference_accuracy == pytest.approx(34.151, abs=1e-3)


def test_pixels_that_would_be_clipped_away_are_refused(tmp_path):
    write_identity(tmp_path)
    x = 255 * RANDOM(0).random((4, 3, 16, 16))
    np.savez(tmp_path / "a.npz", x=x, labels=x + 5)
    with pytest.raises(InputError, match="Set `output_range`"):
        prepare(tmp_path, evaluation="a.npz", metric="psnr")
    workload = prepare(tmp_path, evaluation="a.npz", metric="psnr", output_range=[0, 260])
    assert workload.reference_accuracy == pytest.approx(20 * np.log10(260 / 5), abs=1e-3)
    for name in ("pictures", "targets"):
        (tmp_path / name).mkdir()
        Image.fromarray(np.float32(x[0, 0] / 255)).save(tmp_path / name / "0.tif")
    with pytest.raises(InputError, match=r"0.tif .*its pixels are fractions"):
        prepare(tmp_path, evaluation=TARGETS, metric="psnr")


def test_ssim_is_torchmetrics(tmp_path):
    write_identity(tmp_path, task_data.SIDE)
    task_data.write_shapes(tmp_path, count=3)
    drawn = [task_data.drawn(seed) for seed in range(3)]
    clean, noisy = (task_data.as_tensor(it[kind] for it in drawn) for kind in (0, 1))
    _, maps = structural_similarity_index_measure(
        noisy, clean, data_range=1.0, return_full_image=True
    )
    workload = prepare(tmp_path, evaluation={"path": "noisy", "labels": "clean"}, metric="ssim")
    # Without the rim, where the window would reach outside the picture.
    assert workload.reference_accuracy == pytest.approx(
        maps[..., 5:-5, 5:-5].mean().item(), abs=1e-4
    )


def test_a_hub_restorer_keeps_its_head(tmp_path):
    torch.manual_seed(0)
    sizes = {"embed_dim": 8, "depths": [1], "num_heads": [2], "window_size": 4, "image_size": 16}
    model = transformers.Swin2SRForImageSuperResolution(transformers.Swin2SRConfig(**sizes))
    model.eval().save_pretrained(tmp_path / "hub")
    transformers.Swin2SRImageProcessor().save_pretrained(tmp_path / "hub")
    large = [task_data.drawn(seed, (32, 24))[0] for seed in range(2)]
    small = [it.resize((16, 12)) for it in large]
    save(tmp_path / "pictures", small)
    save(tmp_path / "targets", large)
    with torch.no_grad():
        found = model(task_data.as_tensor(small)).reconstruction.clip(0, 1)
    errors = (found - task_data.as_tensor(large)).square().mean((1, 2, 3))
    workload = prepare(tmp_path, source="hf:hub", evaluation=TARGETS)
    assert workload.reference_accuracy == pytest.approx(
        -10 * errors.log10().mean().item(), abs=1e-3
    )


@pytest.fixture
def ultralytics(tmp_path):
    for split, count in (("train", 3), ("val", 2)):
        for kind in ("images", "labels"):
            (tmp_path / "set" / kind / split).mkdir(parents=True)
        save(tmp_path / "set/images" / split, np.zeros((count, 8, 8, 3)))
        (tmp_path / "set/labels" / split / "0.txt").write_text("1 0.5 0.5 0.5 0.5\n")
    (tmp_path / "set/val.txt").write_text("./images/val/0.png\n./images/val/1.png\n")
    return tmp_path


@pytest.mark.parametrize(
    ("file", "text"),
    [
        ("set/data.yaml", "train: images/train\nval: images/val\ntest:\nnames: [no, dog]"),
        ("a.yml", "path: set\ntrain: images/train\nval: [val.txt]\nnames:\n  0: no\n  1: dog"),
        ("set/data.yaml", "train: ../images/train\nval: ../images/val\nnames: ['no', 'dog']"),
        ("set/data.yaml", "path: /gone/x\ntrain: images\\train\nval: images/val\nnames: [no, dog]"),
    ],
)
def test_a_data_yaml_gives_splits_boxes_and_names(ultralytics, file, text):
    (ultralytics / file).write_text(text, "utf-8-sig")
    spec = DataSpec(path=ultralytics / file)
    calibration, evaluation = (
        open_dataset(spec, role, (), ultralytics) for role in ("calibration", "evaluation")
    )
    assert (calibration.count, evaluation.count) == (3, 2)
    assert evaluation.boxes.categories == {0: "no", 1: "dog"}
    assert evaluation.boxes.boxes[0].tolist() == [[0.25, 0.25, 0.75, 0.75, 1, 0]]
    sent = {path.resolve() for path in data_paths(spec)}  # What a job takes to the cluster.
    assert {ultralytics / "set" / it / "val" for it in ("images", "labels")} <= sent


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("val: images/gone", r"val is 'images/gone', which is not in .* Set `path`"),
        (
            "val: images/val\nnames: [cat]",
            r"0.png is labelled with the class 1, .* Add it to `names`",
        ),
        ("val: [", "is not valid YAML"),
        ("epochs: 3", "is no Ultralytics data.yaml"),
    ],
)
def test_a_wrong_data_yaml_names_its_fault(ultralytics, text, message):
    (file := ultralytics / "set/data.yaml").write_text(text)
    with pytest.raises(InputError, match=message):
        open_dataset(DataSpec(path=file), "evaluation", (), ultralytics)


def test_a_data_yaml_may_nest_its_folders_and_have_keypoints_and_backgrounds(tmp_path):
    for folder in ("images/2020/val", "images/empty", "labels/2020/val"):
        (tmp_path / folder).mkdir(parents=True)
        save(tmp_path / folder, np.zeros((int("images" in folder), 8, 8, 3)))
    (tmp_path / "labels/2020/val/0.txt").write_text("0 0.5 0.5 0.5 0.5 0.1 0.2 0.3 0.4\n")
    (tmp_path / "a.yaml").write_text("val: [images/2020/val, images/empty]\nkpt_shape: [2, 2]")
    dataset = open_dataset(DataSpec(path=tmp_path / "a.yaml"), "evaluation", (), tmp_path)
    assert [it.tolist() for it in dataset.boxes.boxes] == [[[0.25, 0.25, 0.75, 0.75, 0, 0]], []]
