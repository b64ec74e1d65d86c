"""The flags that stand for a campaign's keys, in `run`, `init` and `check`."""

from __future__ import annotations

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any

from trtfleet.cli.output import comma_separated
from trtfleet.cli.targets import add_dim_option, add_target_options, dims_from, named_value
from trtfleet.records.config import PRECISIONS
from trtfleet.records.targets import Targets
from trtfleet.records.user_code import is_reference

# Flags whose value is that of a key in `[[models]]`. A dot leads into an inner table.
_MODEL_KEYS = {
    "data": "evaluation",
    **{flag: f"evaluation.{flag}" for flag in ("labels", "limit")},
    **{flag: f"images.{flag}" for flag in ("resize", "crop", "mean", "std")},
    **{flag: flag for flag in ("calibration", "checkpoint", "classes", "tokenizer", "baseline")},
    **{flag: flag for flag in ("task", "metric", "output", "postprocess")},
}
_PATHS = ("data", "labels", "calibration", "checkpoint", "classes", "baseline")
_FUNCTIONS = ("data", "calibration", "metric", "postprocess")


def add_campaign_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("the model and its data").add_argument
    add_data_option(add)
    add("--labels", type=path, metavar="PATH", help="the labels, if they are not with that data")
    add("--limit", type=int, metavar="N", help="use only this many samples of that data")
    add(
        "--calibration",
        type=path,
        metavar="PATH",
        help="data to calibrate INT8 and FP8 on (default: a part of --data)",
    )
    add("--checkpoint", type=path, metavar="FILE", help="weights to load into a PyTorch model")
    add("--task", metavar="NAME", help="such as detection (default: inferred from model and data)")
    add("--metric", metavar="NAME", help="such as top5, or your own as FILE.py:FUNCTION")
    add("--output", metavar="NAME", help="the model's output that the metric reads")
    add("--postprocess", metavar="NAME", help="how a detector's outputs become boxes, such as yolo")
    add("--classes", type=path, metavar="FILE", help="the class names in order, one on each line")
    add("--tokenizer", metavar="NAME", help="a Hugging Face tokenizer's name or folder")
    add(
        "--input",
        action="append",
        default=[],
        type=_input_shape,
        metavar="NAME=3,224,224",
        help="the shape of a PyTorch model's input, without the batch; repeatable",
    )
    add_dim_option(add, "the size of a dynamic dimension, such as sequence=128; repeatable")
    sides, channels = _one_or_several(int, "224 or 480,640"), _one_or_several(float, "0.5,0.4,0.4")
    add("--resize", type=sides, metavar="N|H,W", help="resize images: the shorter side, or both")
    add("--crop", type=sides, metavar="N|H,W", help="then crop their centre to this size")
    add("--mean", type=channels, metavar="R,G,B", help="subtract this from pixels of 0 to 1")
    add("--std", type=channels, metavar="R,G,B", help="then divide them by this")
    add(
        "--baseline",
        type=path,
        metavar="FILE.engine",
        help="an existing TensorRT engine of this model, to measure and compare with",
    )
    add = parser.add_argument_group("the search").add_argument
    add_space_options(add)
    add("--trials", type=int, metavar="N", help="the most trials to run on each device type")
    add("--minutes", type=float, metavar="X", help="the longest search on each device type")
    add("--device", type=comma_separated, metavar="a,b", help="use only these device types")
    add_target_options(parser, note="What the chosen engine must meet.")


def add_data_option(add: Callable[..., object]) -> None:
    add(
        "--data",
        type=path,
        metavar="PATH",
        help="the data to measure accuracy on: a file, a folder or FILE.py:FUNCTION",
    )


def add_space_options(add: Callable[..., object]) -> None:
    add(
        "--precision",
        type=comma_separated,
        metavar="a,b",
        help=f"the precisions to try, from: {', '.join(PRECISIONS)}",
    )
    add("--batch-size", type=_whole_numbers, metavar="a,b", help="the batch sizes to try")


def overrides_from(arguments: argparse.Namespace, file: str | Path) -> dict[str, dict[str, Any]]:
    """The flags that were given, as `load_campaign` takes them for the campaign in `file`."""
    given = {flag: value for flag, value in vars(arguments).items() if value not in (None, [])}
    model = {key: _located(it, given[it], file) for it, key in _MODEL_KEYS.items() if it in given}
    model |= {f"inputs.{name}": shape for name, shape in given.get("input", ())}
    model |= {f"dims.{name}": size for name, size in dims_from(arguments).items()}
    return {
        "models": model,
        "space": {key: given[key] for key in ("precision", "batch_size") if key in given},
        "search": {key: given[key] for key in ("trials", "minutes") if key in given},
        "targets": {key: given[key] for key in Targets.model_fields if key in given},
        "hardware": {"devices": given["device"]} if "device" in given else {},
    }


def _located(flag: str, value: Any, campaign: str | Path) -> Any:
    """As the command line means it: from the current folder, and not from the campaign file's."""
    if not isinstance(value, str):
        return value
    place = Path(value).expanduser().absolute()
    if flag in _FUNCTIONS and is_reference(value) and not place.exists():
        return function_for(value, campaign)
    return str(place) if flag in _PATHS or (flag == "tokenizer" and place.is_dir()) else value


def function_for(reference: str, campaign: str | Path) -> str:
    """`module:function` in the current folder, as a campaign in that file must name it."""
    module, _, function = reference.rpartition(":")
    file = Path(module if module.endswith(".py") else f"{module.replace('.', '/')}.py").expanduser()
    is_elsewhere = Path(campaign).expanduser().absolute().parent != Path.cwd()
    return f"{file.absolute()}:{function}" if is_elsewhere and file.is_file() else reference


def path(text: str) -> str:
    if not text:  # As from an unset shell variable; it would mean the current folder.
        raise argparse.ArgumentTypeError("the path is empty")
    return text


def _numbers(text: str, kind: Callable[[str], Any], example: str) -> list[Any]:
    try:
        return [kind(number) for number in comma_separated(text)]
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a list such as {example}") from None


def _whole_numbers(text: str) -> list[int]:
    return _numbers(text, int, "1,8,32")


def _one_or_several(kind: Callable[[str], Any], example: str) -> Callable[[str], Any]:
    return lambda text: _numbers(text, kind, example)[slice(None) if "," in text else 0]


def _input_shape(text: str) -> tuple[str, list[int | str]]:
    name, shape = named_value(text)
    return name, _numbers(shape, lambda it: it if it.isidentifier() else int(it), "3,224,224")
