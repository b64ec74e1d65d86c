"""Torch models: factories, checkpoints, hubs and the export."""

import argparse
import logging
import os
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
import safetensors.torch
import torch

from tests.workloads.making import normal, prepare, prepare_all, run_graph, samples, write_picture
from trtfleet import workloads
from trtfleet.records.errors import InputError
from trtfleet.records.workload import GRAPH_FILE
from trtfleet.workloads.models import export

SOURCE = """
import torch
from torch import nn

def net(classes=3):
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, classes))

held = net().double()

class Pair(nn.Module):
    def forward(self, tokens, scale):
        return {"sum": tokens.float().sum(1, keepdim=True) * scale, "more": (scale + 1, None)}

def pair():
    return Pair(), {"scale": torch.ones(1, 2), "tokens": torch.ones(1, 5, dtype=torch.int64)}

class TracesWrong(nn.Module):
    def forward(self, x):
        return x * len(x)

class Unexportable(nn.Module):
    def forward(self, x):
        return torch.tensor(x.tolist()) * (2 if x.sum() > 0 else 3)
"""
INPUTS = {"x": [4]}


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "nets.py").write_text(SOURCE)
    return tmp_path


@pytest.fixture
def trained():
    made = {}
    exec(SOURCE, made)
    module = made["net"]()
    module(torch.randn(16, 4) + 3)  # Moves BatchNorm's statistics.
    return module.eval()


def prefixed(prefix, weights):
    return {prefix + key: value for key, value in weights.items()}


SAVERS = {
    "plain.pt": torch.save,
    "old.pth": lambda w, file: torch.save(w, file, _use_new_zipfile_serialization=False),
    "parallel.pth": lambda w, file: torch.save({"model": prefixed("module.", w), "epoch": 3}, file),
    "compiled.pt": lambda w, file: torch.save(prefixed("_orig_mod.", w), file),
    "lightning.ckpt": lambda w, file: torch.save(
        {
            "state_dict": prefixed("net.", w) | {"loss.weight": torch.ones(3)},
            "hyper_parameters": argparse.Namespace(rate=np.float64(0.1)),
        },
        file,
    ),
    "weights.safetensors": safetensors.torch.save_file,
}


@pytest.mark.parametrize("name", SAVERS)
def test_a_factory_with_a_checkpoint(folder, trained, name):
    SAVERS[name](trained.state_dict(), folder / name)
    workload, x = prepare(folder, source="nets:net", checkpoint=name, inputs=INPUTS), normal(5, 4)
    expected = trained(torch.tensor(x)).detach()
    np.testing.assert_allclose(run_graph(workload, {"x": x})["output"], expected, atol=1e-5)


def test_a_checkpoint_that_lightning_wrote(folder, trained):
    import lightning

    class Wrapper(lightning.LightningModule):
        def __init__(self, where):
            super().__init__()
            self.save_hyperparameters()
            self.model = trained

    trainer = lightning.Trainer(accelerator="cpu", logger=False, enable_checkpointing=False)
    trainer.strategy.connect(Wrapper(folder))
    trainer.save_checkpoint(folder / "a.ckpt")
    torch.save(trained.state_dict(), folder / "b.pt")
    a, b = (
        prepare(folder, source="nets:net", checkpoint=n, inputs=INPUTS) for n in ("a.ckpt", "b.pt")
    )
    assert a.model_hash == b.model_hash


def test_a_checkpoint_runs_no_pickled_code(folder, trained):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(folder / "ran"),)

    torch.save({"state_dict": MakesAFolder()}, folder / "code.pt")
    torch.save(trained, folder / "whole.pt")
    for name in ("code.pt", "whole.pt"):
        with pytest.raises(InputError, match="without running pickled code"):
            prepare(folder, source="nets:net", checkpoint=name, inputs=INPUTS)
    assert not (folder / "ran").exists()


def test_a_checkpoint_of_another_model_is_refused(folder, trained):
    keys = {"source": "nets:net", "checkpoint": "w.pt", "inputs": INPUTS}
    torch.save(trained.state_dict(), folder / "w.pt")
    with pytest.raises(InputError, match=r"3\.weight is \[3, 8\], and the model's is \[5, 8\]"):
        prepare(folder, arguments={"classes": 5}, **keys)
    torch.save(trained[:2].state_dict(), folder / "w.pt")
    with pytest.raises(InputError, match="lacks 2 of the model's weights"):
        prepare(folder, **keys)


def test_the_users_module_is_left_untouched(folder, trained):
    prepare(folder, source="nets:held", inputs=INPUTS)
    held = sys.modules["nets"].held
    before = {key: value.clone() for key, value in held.state_dict().items()}
    torch.save(trained.state_dict(), folder / "w.pt")
    prepare(folder, source="nets:held", checkpoint="w.pt", inputs=INPUTS)
    assert sys.modules["nets"].held is held and held.training
    torch.testing.assert_close(held.state_dict(), before, rtol=0, atol=0)


def test_the_export_is_cached_until_the_code_changes(folder, monkeypatch):
    first = prepare(folder, source="nets:net", inputs=INPUTS)
    assert onnx.load(first.graph / GRAPH_FILE).opset_import[0].version == 17
    with monkeypatch.context() as patch:
        patch.delattr(export, "_inputs")
        assert prepare(folder, source="nets:net", inputs=INPUTS).graph == first.graph
    (folder / "nets.py").write_text(SOURCE.replace("nn.Dropout()", "nn.ReLU()"))
    assert prepare(folder, source="nets:net", inputs=INPUTS).graph != first.graph


def test_example_inputs_and_nested_outputs(folder):
    workload = prepare(folder, source="nets:pair")
    assert workload.input_shapes(3) == {"scale": (3, 2), "tokens": (3, 5)}
    found = run_graph(workload, {"scale": np.full((1, 2), 2.0), "tokens": np.ones((1, 5), int)})
    assert {k: v.tolist() for k, v in found.items()} == {"sum": [[10, 10]], "more_0": [[3, 3]]}


def test_an_export_that_is_right_at_one_batch_size_only_is_never_used(folder):
    try:
        workload = prepare(folder, source="nets:TracesWrong", inputs=INPUTS)
    except InputError as error:  # torch.export, too, may take len() for a constant.
        assert "differs from PyTorch's" in str(error)
    else:
        assert run_graph(workload, {"x": np.ones((5, 4))})["output"].max() == 5
    with pytest.raises(InputError, match=r"cannot be exported.*By tracing.*By torch.export"):
        prepare(folder, source="nets:Unexportable", inputs=INPUTS)


def test_the_kept_module_loads_without_the_users_code(folder):
    workload = prepare(folder, source="nets:pair", keep=True)
    del sys.modules["nets"]
    module = torch.load(workload.torch_module / "module.pt", weights_only=False)
    assert module(torch.ones(1, 2), torch.ones(1, 5))[0].tolist() == [[5, 5]]


def test_an_untrained_zoo_model_reports_no_accuracy(tmp_path, caplog):
    write_picture(tmp_path / "photos/cat/a.png", "red")
    workload = prepare(tmp_path, source="zoo:resnet18", evaluation="photos")
    assert workload.input_shapes(2) == {"input": (2, 3, 32, 32)}
    assert (workload.metric, workload.reference_accuracy) == (None, None)
    assert "untrained" in caplog.text


def write_noise(folder):
    from PIL import Image

    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (300, 410, 3), np.uint8))
    (folder / "photos").mkdir()
    image.save(folder / "photos/a.png")
    return image


def test_timm_brings_its_own_preprocessing_and_its_image_size_can_be_swept(tmp_path):
    import timm

    image, name = write_noise(tmp_path), "test_resnet"
    keys = {"source": f"timm:{name}", "arguments": {"pretrained": False}, "evaluation": "photos"}
    own = timm.data.create_transform(**timm.data.resolve_model_data_config(timm.create_model(name)))
    np.testing.assert_allclose(
        samples(prepare(tmp_path, **keys).evaluation)[0], own(image), atol=1e-5
    )
    swept = prepare_all(tmp_path, swept={"image_size": [32, 64]}, **keys)
    assert [samples(each.evaluation).shape[2:] for each in swept] == [(32, 32), (64, 64)]


def test_torchvision_brings_its_own_preprocessing(tmp_path):
    from torchvision import models

    image = write_noise(tmp_path)
    torch.save(models.squeezenet1_1().state_dict(), tmp_path / "w.pt")
    workload = prepare(
        tmp_path, source="torchvision:squeezenet1_1", checkpoint="w.pt", evaluation="photos"
    )
    expected = models.SqueezeNet1_1_Weights.DEFAULT.transforms()(image)
    np.testing.assert_allclose(samples(workload.evaluation)[0], expected, atol=1e-5)


TINY = {
    "hidden_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 16,
}


def test_a_hugging_face_image_encoder_with_its_own_preprocessing(tmp_path):
    import transformers

    image = write_noise(tmp_path)
    transformers.ViTModel(transformers.ViTConfig(image_size=32, **TINY)).save_pretrained(
        tmp_path / "vit"
    )
    processor = transformers.ViTImageProcessor(
        size={"height": 32, "width": 32}, image_mean=[0.3] * 3
    )
    processor.save_pretrained(tmp_path / "vit")
    workload = prepare(tmp_path, source="hf:vit", evaluation="photos")
    assert workload.metric == "cosine_similarity"
    expected = processor(image, return_tensors="pt")["pixel_values"]
    np.testing.assert_allclose(samples(workload.evaluation), expected, atol=2.1 / 255)


def test_a_hugging_face_text_classifier_heeds_its_mask_and_its_label_names(tmp_path):
    import transformers

    (tmp_path / "bert").mkdir()
    (tmp_path / "bert/vocab.txt").write_text(
        "[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\ngood\nbad\nfilm\n"
    )
    tokenizer = transformers.BertTokenizer.from_pretrained(tmp_path / "bert")
    names = {0: "SWEET", 1: "SOUR"}
    config = transformers.BertConfig(vocab_size=8, id2label=names, initializer_range=1.0, **TINY)
    model = transformers.BertForSequenceClassification(config).eval()
    for part in (tokenizer, model):
        part.save_pretrained(tmp_path / "bert")
    texts = ["good", "bad bad film", "film good film"]
    logits = torch.cat([model(**tokenizer(text, return_tensors="pt")).logits for text in texts])
    rows = (
        f"{text},{names[int(row.argmax())].lower()}\n"
        for text, row in zip(texts, logits, strict=True)
    )
    (tmp_path / "texts.csv").write_text("text,label\n" + "".join(rows))
    workload = prepare(tmp_path, source="hf:bert", evaluation="texts.csv", dims={"sequence": 12})
    assert workload.reference_accuracy == 1
    found = np.load(workload.evaluation / "reference-0.npy")
    np.testing.assert_allclose(found, logits.detach(), atol=1e-3)


def test_a_text_encoder_learns_a_new_head_and_keeps_its_range_of_shapes(tmp_path):
    import transformers

    (tmp_path / "bert").mkdir()
    (tmp_path / "bert/vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\ngood\nbad\n")
    tokenizer = transformers.BertTokenizer.from_pretrained(tmp_path / "bert")
    torch.manual_seed(0)
    for part in (tokenizer, transformers.BertModel(transformers.BertConfig(vocab_size=7, **TINY))):
        part.save_pretrained(tmp_path / "bert")
    (tmp_path / "texts.csv").write_text("text,label\n" + "good,1\nbad,0\n" * 8)
    (tmp_path / "training.toml").write_text(
        "source = 'hf:bert'\narguments = { num_labels = 2 }\ndims = { sequence = 4 }\n"
        "train = 'texts.csv'\nout = 'w.safetensors'\nepochs = 40\nlearning_rate = 0.02\n"
    )
    workloads.train(tmp_path / "training.toml")
    workload = prepare(
        tmp_path,
        source="hf:bert",
        arguments={"num_labels": 2},
        checkpoint="w.safetensors",
        evaluation="texts.csv",
        shapes={"input_ids": {"min": [1, 3], "opt": [2, 6], "max": [4, 20]}},
    )
    assert (workload.metric, workload.reference_accuracy) == ("top1", 1)
    assert workload.shape_ranges["attention_mask"] == ((1, 3), (2, 6), (4, 20))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"source": "zoo:vgg16"}, "Use one of: vgg7_cifar, resnet18, resnet50"),
        ({"source": "timm:resnet188"}, "Did you mean 'resnet18'"),
        ({"source": "torchvision:resnet_50"}, "Did you mean 'resnet50'"),
        ({"source": "nets:nett"}, "Did you mean 'net'"),
        ({"source": "absent:net"}, "there is no module 'absent'"),
        ({"source": "nets:net"}, "shapes of its inputs are not known"),
        ({"source": "nets:net", "inputs": {"x": [5]}}, "fails in PyTorch on inputs of"),
    ],
)
def test_a_wrong_source_is_explained(folder, keys, message):
    with pytest.raises(InputError, match=message):
        prepare(folder, **keys)


def test_an_export_hushes_its_own_thread_alone(caplog):
    log = logging.getLogger("some.library")
    with export._quiet(), ThreadPoolExecutor(1) as pool:
        log.warning("of the exporter")
        pool.submit(log.warning, "of a trial").result()
    log.warning("afterwards")
    assert caplog.messages == ["of a trial", "afterwards"]
