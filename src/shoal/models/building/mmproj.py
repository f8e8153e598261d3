"""What a tower's builder is given of an `mmproj` file, which is llama.cpp's form of a vision tower."""

from dataclasses import dataclass

from shoal._errors import CheckpointError
from shoal.checkpoints.checkpoint import Checkpoint
from shoal.models.metadata import Config, TensorLoader
from shoal.models.spec import ModelSpec


@dataclass(frozen=True)
class Mmproj:
    keys: Config  # those under `clip.`, such as `use_gelu`
    vision: Config  # those under `clip.vision.`, such as `patch_size`
    tensors: TensorLoader  # without any audio tower's
    text: ModelSpec
    model: Checkpoint  # the text model's own file

    @staticmethod
    def of(file: Checkpoint, model: Checkpoint, text: ModelSpec) -> "Mmproj":
        tensors = TensorLoader(file)
        tensors.skip("a.", "mm.a.")
        keys, vision = (Config(file.path, file.metadata, prefix) for prefix in ("clip.", "clip.vision."))
        return Mmproj(keys, vision, tensors, text, model)

    @property
    def projector_type(self) -> object:
        """A file with an audio tower too has a type for each, and the oldest have none."""
        return self.vision.get("projector_type", self.keys.get("projector_type", "mlp"))

    def require_architecture(self, *architectures: str) -> None:
        """Two families' models may have the same width."""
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
        return Config(self.model.path, self.model.metadata).items("tokenizer.ggml.tokens")
