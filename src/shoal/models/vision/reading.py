"""The tools that vision towers are read with, from a Hugging Face folder or from llama.cpp's mmproj file."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from shoal._errors import CheckpointError
from shoal.checkpoints.blocks import Floats
from shoal.checkpoints.checkpoint import Checkpoint, read_json
from shoal.checkpoints.tensor import Tensor
from shoal.models import maths
from shoal.models.building.metadata import CheckpointConfig, TensorLoader
from shoal.models.parts import Heads, Linear, Norm, Rope
from shoal.models.spec import Layer, Model, ModelSpec, PictureSpec

# The most tokens for a picture. A vision tower's time grows faster than its patches: processors allow up to 16,384
# tokens, which would take a CPU an hour.
MAX_ROWS, _LOW_DETAIL_ROWS = 1024, 256
DOWN, ACROSS = 1, 2  # as `Rope.axes` numbers them

_MAX_PATCHES = 16384  # bounds a vision tower's buffers
_BICUBIC = 3
_GGUF_KEYS = {
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_hidden_layers": "block_count",
    "num_attention_heads": "attention.head_count",
    "rms_norm_eps": "attention.layer_norm_epsilon",
    "patch_size": "patch_size",
    "spatial_merge_size": "spatial_merge_size",
    "image_mean": "image_mean",
    "image_std": "image_std",
}

Vision = tuple[Model, PictureSpec]  # a vision tower, and how a picture is cut up for it
Names = tuple[str, str]  # a name in safetensors, and the same name in an mmproj file


@dataclass(frozen=True)
class Mmproj:
    """An opened mmproj file, with the text model that it is tried for."""

    keys: CheckpointConfig  # those under `clip.`, such as `use_gelu`
    vision: CheckpointConfig  # those under `clip.vision.`, such as `patch_size`
    tensors: TensorLoader  # without any audio tower's
    text: ModelSpec
    model: Checkpoint  # the text model's own file

    @staticmethod
    def of(file: Checkpoint, model: Checkpoint, text: ModelSpec) -> "Mmproj":
        tensors = TensorLoader(file)
        tensors.skip("a.", "mm.a.")
        keys, vision = CheckpointConfig.of(file, "clip."), CheckpointConfig.of(file, "clip.vision.")
        return Mmproj(keys, vision, tensors, text, model)

    @property
    def projector_type(self) -> object:
        """A file that also has an audio tower has a key for each type. The oldest files, LLaVA's, have none."""
        return self.vision.get("projector_type", self.keys.get("projector_type", "mlp"))

    def require_architecture(self, *architectures: str) -> None:
        """Refuse another family's text model. The tensors' shapes don't suffice, since it may have the same width."""
        if self.text.architecture not in architectures:
            raise CheckpointError(f"it is for a {architectures[0]} model, and this is {self.text.architecture}")

    def has_token(self, text: str) -> bool:
        return text in self._tokens

    def token(self, text: str, *substitutes: str) -> int:
        """The id of a token that the text model must have, such as its placeholder for a picture."""
        if (found := next(filter(self.has_token, (text, *substitutes)), None)) is None:
            raise CheckpointError(f"it is for a model with the token {text}, which this one lacks")
        return self._tokens.index(found)

    @property
    def _tokens(self) -> list[object]:
        return CheckpointConfig.of(self.model).items("tokenizer.ggml.tokens")


def read_processor(folder: Path) -> CheckpointConfig:
    """The settings of transformers' image processor."""
    nested = CheckpointConfig(folder, read_json(folder / "processor_config.json", required=False))
    if nested.get("image_processor"):
        return nested.section("image_processor")
    return CheckpointConfig(folder, read_json(folder / "preprocessor_config.json"))


@dataclass(frozen=True)
class VisionReader:
    """Reads a vision tower's tensors, or those of one of its layers, from safetensors or an mmproj file."""

    config: CheckpointConfig  # the vision tower's and its processor's settings, under transformers' names
    tensors: TensorLoader
    text: ModelSpec
    prefix: str = ""

    @property
    def width(self) -> int:
        return self.config.count("hidden_size")

    def name(self, names: Names) -> str:
        return self.prefix + (names[1] if self.tensors.is_gguf else names[0])

    def layers(self, prefix: str, read: Callable[["VisionReader"], Layer]) -> tuple[Layer, ...]:
        root = self.name((prefix, "v.blk"))
        return tuple(read(replace(self, prefix=f"{root}.{i}.")) for i in range(self.config.count("num_hidden_layers")))

    def shape(self, names: Names) -> tuple[int, ...] | None:
        """Of a module's weight, or None if that doesn't exist or has been taken."""
        return self.tensors.shape(f"{self.name(names)}.weight")

    def tensor(self, names: Names, *shape: int) -> Tensor:
        return self.tensors.take(self.name(names), *shape)

    def linear(self, names: Names, outputs: int, inputs: int | None = None) -> Linear:
        return self.tensors.linear(self.name(names), outputs, inputs or self.width)

    def rms_norm(self, names: Names, epsilon: float, size: int | None = None) -> Norm:
        return Norm(self.tensors.take(f"{self.name(names)}.weight", size or self.width), epsilon)

    def layer_norm(self, names: Names, epsilon: float) -> Norm:
        return self.tensors.layer_norm(self.name(names), self.width, epsilon)

    def patch_kernel(self, names: Names, *frames: int) -> Tensor:
        """The patch embedding's kernel, as [width, colour, any frames, y, x]. MLX stores the colours last."""
        shape = (*frames, *[self.config.count("patch_size")] * 2)
        usual = (self.width, 3, *shape)
        if self.tensors.shape(self.name(names)) == (self.width, *shape, 3) != usual:
            return self.tensor(names, self.width, *shape, 3).computed(colours_first, shape=usual)
        return self.tensor(names, *usual)

    def heads(self, size: int, axes: tuple[int, int], *, theta: float, alternating: bool = False) -> Heads:
        """Heads with 2-D RoPE. Both axes get the even frequencies of 1-D RoPE.

        If `alternating`, the second axis gets the odd ones instead.
        """
        count, settings = self.config.count("num_attention_heads"), self.config.section("rope_parameters")
        kv_count = self.config.count("num_key_value_heads", count)
        self.config.check_heads(count, kv_count, size)
        if size % 4:
            raise self.config.invalid("num_attention_heads", "a count that gives a head size divisible by 4")
        settings.require("rope_type", "axial", "default")
        theta = settings.number("rope_theta", self.config.get("rope_theta", theta))
        exponents = np.arange(0, size, 4) / size
        second_exponents = exponents + 2 / size if alternating else exponents
        frequencies = maths.powers(theta, -np.concatenate([exponents, second_exponents]))
        rope = Rope(tuple(frequencies.tolist()), axes=tuple(axis for axis in axes for _ in exponents))
        return Heads(count=count, kv_count=kv_count, size=size, scale=maths.inverse_sqrt(size), rope=rope)

    def pictures(self, style: Any, merge: int, max_rows: int, **more: Any) -> PictureSpec:
        config, patch = self.config, self.config.count("patch_size")
        if max_rows * merge**2 > _MAX_PATCHES:
            raise CheckpointError(f"a picture would have {max_rows * merge**2:,} patches, of at most {_MAX_PATCHES:,}")
        for key in ("do_resize", "do_rescale"):
            config.require(key, True)
        config.require("rescale_factor", 1 / 255)
        is_normalised = config.require("do_normalize", True, False)
        spec = PictureSpec(
            token=config.count("image_token_id"),
            style=style,
            edge=0,
            tile=patch * merge,
            patch=patch,
            resample=config.require("resample", _BICUBIC, *range(6)),
            mean=tuple(config.numbers("image_mean", 3, least=-1)) if is_normalised else (0.0,) * 3,
            deviation=tuple(config.numbers("image_std", 3)) if is_normalised else (1.0,) * 3,
            merge=merge,
            max_rows=max_rows,
            low_detail_rows=min(max_rows, _LOW_DETAIL_ROWS),
        )
        return replace(spec, **more)

    def spec(self, patches: int) -> ModelSpec:
        sizes = "num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads"
        layers, width, inner, heads = map(self.config.count, sizes)
        return ModelSpec("vision", layers, width, inner, heads, heads, 1, patches).as_encoder()


@dataclass(frozen=True, kw_only=True)
class GridVisionTower:
    """How to build a vision tower that reads a picture whole, as a grid of patches of any shape."""

    build: Callable[[VisionReader], Vision]
    model_types: tuple[str, ...]
    # From each prefix that its tensors may have in safetensors, after any "model.", to the prefix that `build` uses.
    prefixes: Mapping[str, str]
    defaults: Mapping[str, Any]
    # Takes config.json and the processor's settings, and returns what `build` needs beside vision_config.
    folder_settings: Callable[[CheckpointConfig, CheckpointConfig], Mapping[str, Any]]
    projector_type: str
    architectures: tuple[str, ...]  # the general.architecture of the GGUF text models that it fits
    mmproj_settings: Callable[[Mmproj], Mapping[str, Any]]

    def from_folder(self, checkpoint: Checkpoint, text: ModelSpec) -> Vision:
        own = {new: tensor for name, tensor in checkpoint.tensors.items() if (new := self._renamed(name))}
        if not own:
            raise CheckpointError(f"{checkpoint.path} has only the language model's tensors")
        whole, processor = CheckpointConfig.of(checkpoint), read_processor(checkpoint.path)
        settings = self.defaults, processor, whole.section("vision_config"), self.folder_settings(whole, processor)
        tensors = TensorLoader(replace(checkpoint, tensors=own))
        built = self.build(VisionReader(whole.merged(*settings), tensors, text))
        tensors.finish("inv_freq")
        return built

    def from_mmproj(self, file: Mmproj) -> Vision:
        file.require_architecture(*self.architectures)
        stated = {name: value for name, key in _GGUF_KEYS.items() if (value := file.vision.get(key)) is not None}
        config = file.vision.merged(self.defaults, stated, self.mmproj_settings(file))
        return self.build(VisionReader(config, file.tensors, file.text))

    def _renamed(self, name: str) -> str | None:
        name = name.removeprefix("model.")
        return next((new + name[len(old) :] for old, new in self.prefixes.items() if name.startswith(old)), None)


def colours_first(kernel: Floats) -> Floats:
    return np.moveaxis(kernel, -1, 1)
