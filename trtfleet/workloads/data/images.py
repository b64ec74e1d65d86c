"""A model's own image settings, and the user's."""

from __future__ import annotations

from trtfleet.records.data_spec import ImageSettings
from trtfleet.workloads.pipeline.pictures import scaled_resize


def merged(own: ImageSettings, chosen: ImageSettings) -> ImageSettings:
    """The user's settings over the model's. A new crop alone keeps the model's share of margin."""
    changes = chosen.model_dump(exclude_none=True)
    if chosen.crop:
        changes["resize"] = chosen.resize or scaled_resize(own, chosen.crop)
    elif isinstance(chosen.resize, tuple):
        changes["crop"] = chosen.resize
    elif isinstance(chosen.resize, int) and own.crop and chosen.resize < min(own.crop):
        changes["crop"] = (chosen.resize, chosen.resize)
    return own.model_copy(update=changes)
