"""What a Hugging Face model's processor says of its pictures or its sound."""

from __future__ import annotations

import contextlib
from dataclasses import replace
from typing import Any

from trtfleet.records.data_spec import ImageSettings
from trtfleet.workloads.data.texts import load_tokenizer
from trtfleet.workloads.model_defaults import ModelDefaults
from trtfleet.workloads.models.extras import import_extra

_PILLOW_FILTERS = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic"}
_WHISPER_KEYS = ("feature_size", "sampling_rate", "hop_length", "chunk_length", "n_fft")


def image_settings(processor: Any, sees_all: bool) -> ImageSettings:
    """`sees_all` is for a model that must see the whole picture, and gets no padding mask."""

    def sides(key: str) -> dict[str, int]:
        size = getattr(processor, key, None) or {}
        given = size if isinstance(size, dict) else vars(size)
        return {key: given[key] for key in ("height", "width", "shortest_edge") if given.get(key)}

    size, crop_size = sides("size"), sides("crop_size")
    resize: Any = size.get("shortest_edge") or ((size["height"], size["width"]) if size else None)
    crop = (resize, resize) if isinstance(resize, int) else resize
    share = getattr(processor, "crop_pct", None)
    if crop_size and getattr(processor, "do_center_crop", False):
        resize = (crop_size["height"], crop_size["width"]) if sees_all else resize
        crop = crop_size["height"], crop_size["width"]
    elif share and isinstance(resize, int) and resize < 384:
        resize = int(resize / share)  # ConvNeXt's rule, which ResNet shares.
    elif share or sees_all:
        resize = crop
    normalizes = getattr(processor, "do_normalize", True) and getattr(processor, "image_mean", None)
    return ImageSettings.model_validate(
        {
            "resize": resize,
            "crop": crop,
            "interpolation": _PILLOW_FILTERS.get(getattr(processor, "resample", 2), "bilinear"),
            "pixel_max": round(255 * (processor.rescale_factor if processor.do_rescale else 1), 6),
            "mean": processor.image_mean if normalizes else 0,
            "std": processor.image_std if normalizes else 1,
        }
    )


def speech_defaults(name: str, defaults: ModelDefaults, is_ctc: bool = True) -> ModelDefaults:
    """With the feature extractor and the CTC vocabulary of a hub name or a folder."""
    transformers = import_extra("transformers", name)
    with contextlib.suppress(OSError):  # A folder may hold a vocabulary alone.
        extractor = transformers.AutoFeatureExtractor.from_pretrained(name)
        normalizes = bool(getattr(extractor, "do_normalize", False))
        audio = {"rate_hz": extractor.sampling_rate, "normalize": normalizes}
        if isinstance(extractor, transformers.WhisperFeatureExtractor):
            audio["whisper"], is_ctc = (
                {key: getattr(extractor, key) for key in _WHISPER_KEYS},
                False,
            )
        defaults = replace(defaults, audio=audio)
    if not is_ctc:
        return defaults
    tokenizer = load_tokenizer(name)
    tokens = tokenizer.convert_ids_to_tokens(range(len(tokenizer)))
    # The padding token is CTC's blank. SentencePiece marks a word's start with a low line.
    spelling = dict.fromkeys(set(tokenizer.all_special_tokens) - {tokenizer.unk_token}, "")
    spelling[getattr(tokenizer, "word_delimiter_token", None) or "|"] = " "
    vocabulary = [spelling.get(token, token).replace("\u2581", " ") for token in tokens]
    return replace(defaults, decoding=defaults.decoding | {"vocabulary": vocabulary})
