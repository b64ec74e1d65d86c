"""What a model says about itself, beyond its graph."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from trtfleet.records.data_spec import ImageSettings

if TYPE_CHECKING:
    from trtfleet.workloads.pipeline.pictures import Fit

CIFAR10_CLASSES = (
    *("airplane", "automobile", "bird", "cat", "deer"),
    *("dog", "frog", "horse", "ship", "truck"),
)


@dataclass(frozen=True)
class ModelDefaults:
    """The model's own defaults, which the user's settings override."""

    images: ImageSettings = field(default_factory=ImageSettings)
    tokenizer: str | None = None
    classes: tuple[str, ...] | None = None
    postprocess: str | None = None
    is_encoder: bool = False
    is_trained: bool = True
    image_side: int = 224  # Where nothing else gives a picture's size.
    takes_unit_pixels: bool = False  # Pixels from 0 to 1 are its kind's custom, and not a guess.
    picture_fit: Fit = "cover"
    task: str | None = None  # The one that its head, or its library, is for.
    score_count: int | None = None  # Of a classifier's head.
    max_tokens: int | None = None
    lowercases: bool = False  # Its texts, before its tokenizer sees them.
    # Put before a "query", a "passage", or by "default" any other text.
    prompts: dict[str, str] = field(default_factory=dict)
    audio: dict[str, Any] | None = None  # As `ClipEncoder` takes it.
    decoding: dict[str, Any] = field(default_factory=dict)  # For its task's decoder.
