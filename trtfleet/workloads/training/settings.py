"""A training file."""

from __future__ import annotations

from typing import Literal

from pydantic import Field, model_validator

from trtfleet.records.data_spec import Data
from trtfleet.records.model_spec import ModelSource
from trtfleet.records.settings import LocalPath, Settings


class Schedule(Settings):
    """How a model is trained, whatever the model and the data."""

    epochs: int = Field(default=10, ge=1, description="Passes over the training data.")
    batch_size: int = Field(default=128, ge=2, description="Samples in one step.")
    optimizer: Literal["adamw", "adam", "sgd"] = Field(
        default="adamw", description="`sgd` uses Nesterov momentum."
    )
    learning_rate: float = Field(default=0.001, gt=0, description="The peak of the schedule.")
    schedule: Literal["one_cycle", "cosine", "constant"] = Field(
        default="one_cycle",
        description="`one_cycle` warms up over a fifth of the steps, and then follows a cosine.",
    )
    weight_decay: float = Field(
        default=0.0005, ge=0, description="It does not apply to biases and norms."
    )
    momentum: float = Field(default=0.9, gt=0, lt=1, description="For Adam, its first beta.")
    label_smoothing: float = Field(default=0.0, ge=0, lt=1, description="As in cross-entropy.")
    augment: tuple[Literal["flip", "shift"], ...] = Field(
        default=(),
        description="`flip` mirrors left and right; `shift` moves by up to an eighth of the side.",
    )
    sparsity: bool = Field(
        default=False,
        description="Keep the larger two of every four weights of each convolution and linear "
        "layer, and hold the others at zero.",
    )
    prune_at: float = Field(
        default=0.0,
        ge=0,
        le=0.9,
        description="The share of the training that stays dense, for training from scratch.",
    )
    fake_quantization: bool = Field(
        default=False,
        description="Round those layers' weights and inputs to INT8 in the forward pass. The "
        "checkpoint holds float weights and no scales.",
    )
    time_limit_s: float | None = Field(
        default=None,
        gt=0,
        description="A limit on the training steps. The schedule is squeezed to fit, so the rate "
        "still anneals.",
    )
    seed: int = Field(
        default=0,
        ge=0,
        lt=2**31,
        description="Seeds the weights, the order of the samples and the augmentation.",
    )
    device: Literal["auto", "cpu", "gpu"] = Field(
        default="auto", description="`auto` takes one GPU if there is one."
    )
    mixed_precision: bool = Field(
        default=True, description="On a GPU, train in BF16 from Ampere on, and otherwise in FP16."
    )
    num_workers: int = Field(
        default=0,
        ge=0,
        description="Loader processes. With 0 no shared memory is used, which suits containers.",
    )
    save_every_s: float = Field(
        default=60.0,
        ge=0,
        description="How often the state for a resume is saved, at the end of an epoch.",
    )


class TrainingSettings(ModelSource, Schedule):
    """A whole training file."""

    train: Data = Field(description="Labelled data, in any layout that a campaign takes.")
    validation: Data | None = Field(
        default=None, description="Data that is scored once, at the end, in FP32."
    )
    out: LocalPath = Field(description="The `.safetensors` file that gets the model's state dict.")
    loss: str | None = Field(
        default=None,
        description="A `module:function` that is called with the first output and the labels. By "
        "default cross-entropy.",
    )

    @model_validator(mode="after")
    def _can_be_trained(self) -> TrainingSettings:
        if self.kind == "onnx":
            raise ValueError("source is an ONNX file, which cannot be trained. Give a torch model.")
        if self.out.suffix != ".safetensors":
            raise ValueError(f"out is {self.out.name}. Give a file name that ends in .safetensors.")
        if self.checkpoint and self.checkpoint.resolve() == self.out.resolve():
            raise ValueError("out would overwrite checkpoint. Give it another name.")
        return self
