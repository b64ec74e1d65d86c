"""The measurements that the shipped recommender learns from. docs/recommender.md credits them."""

import hashlib
import json
from pathlib import Path

import pandas as pd
import timm
import torch
import tracing
from torch import nn

from trtfleet.graphs import fusion, operations
from trtfleet.recommender.features.catalogue import specs_of
from trtfleet.recommender.features.rows import load_kernels
from trtfleet.recommender.kernels.encoding import Case
from trtfleet.recommender.kernels.network import Example
from trtfleet.records.files import cached_folder, hash_file
from trtfleet.records.kernels import KERNELS_FILE, KernelGraph, stored_name
from trtfleet.results import current_rows, load_results, open_store, to_rows

BENCHMARKS = Path(__file__).resolve().parents[2]
FOLDS = 5
# The other recorded campaigns took turns at their GPU with other work, so nothing learns from them.
CAMPAIGNS = (
    *("cifar10/run", "resnet18/run", "speed/results/recorded"),
    *("transformers/distilbert-run", "transformers/vit-b-run"),
)
# The power that the table's rows reach is the limit of the PCIe cards; the H100's was set lower.
ENERGY_GPUS = {
    "A100": specs_of("A100-PCIe-40GB"),
    "H100": specs_of("H100-PCIe-80GB", {"power_limit_w": 310}),
}
BERT_GPUS = {"A100": "A100-40GB", "V100": "V100-16GB"}
BERT_SIZES = {"bert-base": (12, 768), "bert-large": (24, 1024)}
# A family is a module of timm. These are so alike that they count as one.
_RELATIVES = {
    "resnet": "resnetv2 res2net resnest sknet senet tresnet",
    "vit": "vision_transformer vision_transformer_hybrid vision_transformer_relpos deit beit eva",
    "swin": "swin_transformer swin_transformer_v2 swin_transformer_v2_cr",
    "efficientnet": "mobilenetv3 hardcorenas rexnet",
    "inception": "inception_v3 inception_v4 inception_resnet_v2",
    "xception": "xception_aligned",
    "nasnet": "pnasnet",
    "efficientformer": "efficientformer_v2",
    "ghostnet": "repghost",
    "byobnet": "byoanet",
}
_FAMILIES = {name: family for family, names in _RELATIVES.items() for name in names.split()}
_FAMILY_WORDS = {"bert": "bert", "minilm": "bert", "vit-b": "vit", "vgg": "vgg", "resnet": "resnet"}


def family_of(model):
    if timm.is_model(model):
        module = timm.models.model_entrypoint(model).__module__.rpartition(".")[2]
        is_resnet = module == "byobnet" and ("resne" in model or "gernet" in model)
        return "resnet" if is_resnet else _FAMILIES.get(module, module)
    return next((it for word, it in _FAMILY_WORDS.items() if word in model.lower()), model)


def fold_of(family):
    """By a hash of the name, so that nobody chose it."""
    return int(hashlib.sha256(family.encode()).hexdigest(), 16) % FOLDS


def timm_kernels(architecture, image_size):
    def fill(folder):
        with torch.device("meta"):
            module = timm.create_model(architecture)
            if module.pretrained_cfg.get("fixed_input_size"):
                module = timm.create_model(architecture, img_size=image_size)
        kernels = tracing.traced_kernels(module, (3, image_size, image_size))
        (folder / KERNELS_FILE).write_text(kernels.to_json())

    code = [hash_file(Path(module.__file__)) for module in (tracing, fusion, operations)]
    folder = cached_folder("benchmarks", [architecture, image_size, timm.__version__, code], fill)
    return KernelGraph.from_fields(json.loads((folder / KERNELS_FILE).read_text()))


class _BertLayer(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.heads, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )
        self.norm = nn.LayerNorm(width)

    def forward(self, tokens):
        heads = self.heads(tokens).unflatten(2, (3, -1, 64)).permute(2, 0, 3, 1, 4)
        attended = nn.functional.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2)
        tokens = self.norm(tokens + self.out(attended))
        return self.norm(tokens + self.mlp(tokens))


def bert_kernels(model, length):
    depth, width = BERT_SIZES[model]
    with torch.device("meta"):
        layers = [_BertLayer(width) for _ in range(depth)]
        ends = nn.Embedding(30522, width), nn.LayerNorm(width), nn.Linear(width, 2)
    return tracing.traced_kernels(
        nn.Sequential(*ends[:2], *layers, ends[2]), (length,), torch.int64
    )


def energy_examples(data):
    """One for each architecture, picture size and GPU: the middle one of its checkpoints."""
    graphs = {}
    for name, device in ENERGY_GPUS.items():
        table = pd.read_csv(data / "tables" / "energy" / f"{name}_TRT.csv").dropna(subset="Latency")
        # Tracing unrolls its LSTMs, which an exporter keeps whole.
        table = table[~table["Model Name"].str.startswith("sequencer")]
        table = table.assign(architecture=table["Model Name"].str.partition(".")[0])
        for key, rows in table.groupby(["architecture", "Input Size"]):
            if key not in graphs:
                graphs[key] = timm_kernels(key[0], int(key[1]))
            row = rows.sort_values("Throughput").iloc[len(rows) // 2]
            case = Case(graphs[key], int(row["Optimal BS"]), "fp16", device)
            power_w = row["Energy"] * row["Throughput"] / 1000
            yield Example(case, row["Latency"], power_w, "energy", family_of(key[0]))


def bert_examples(data):
    table = pd.read_csv(data / "tables" / "bert" / "latest_per_gpu.csv")
    table = table[table["model"].isin(BERT_SIZES)]
    for key, rows in table.groupby(["model", "seq_len"]):
        graph = bert_kernels(*key)
        for row in rows.itertuples():
            case = Case(graph, row.batch, row.precision, specs_of(BERT_GPUS.get(row.gpu, row.gpu)))
            yield Example(case, row.mean_ms, None, "bert", "bert")


def campaign_examples(folder):
    """Those that `check` predicts: dense TensorRT engines, launched as a CUDA graph."""
    rows = current_rows(load_results(folder))
    graphs, store = load_kernels(rows, [folder]), open_store(folder)
    for row in to_rows(rows):
        config = json.loads(row["config"])
        graph = graphs.get(stored_name(row["model_hash"], config.get("dims", {})))
        is_plain = row["cuda_graph"] and not (row["sparsity"] or row["placed"])
        if graph and is_plain and row["status"] == "ok" and row["backend"].startswith("tensorrt"):
            device = specs_of(row["device_type"], row)
            layers = store.read_layers(row["trial_id"]) or ()
            yield Example(
                Case(graph, row["batch_size"], row["precision"], device),
                row["latency_ms"],
                row["power_w"],
                f"{row['backend']} {row['runtime_version'].partition('.')[0]}",
                family_of(row["model"]),
                [(it.onnx_nodes, it.time_ms) for it in layers if it.time_ms],
            )


def load_examples(data):
    """The two public tables, and our own `CAMPAIGNS`."""
    ours = (example for name in CAMPAIGNS for example in campaign_examples(BENCHMARKS / name))
    return [*energy_examples(data), *bert_examples(data), *ours]
