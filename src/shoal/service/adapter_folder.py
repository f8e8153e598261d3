"""The adapters that admins load and unload while a server runs, from one folder."""

import threading
from collections.abc import Iterable
from pathlib import Path

from shoal._errors import ModelNotFoundError, RequestError, ShoalError
from shoal.checkpoints.lora import PEFT_FILES
from shoal.engine.runner import Runner
from shoal.service.names import ModelNames


class AdapterFolder:
    """An adapter stays with its model's name until it is unloaded, so it loads again whenever the model does."""

    def __init__(self, folder: Path | None, names: ModelNames) -> None:
        self._folder, self._names, self._lock = folder and folder.expanduser().resolve(), names, threading.Lock()
        if self._folder and not self._folder.is_dir():
            raise RequestError(f"`adapter_dir` is {folder}, which is not a folder; create it", "adapter_dir")

    def locate(self, given: str) -> Path:
        """A path that is relative to the folder, or absolute. The error is the same whatever lies outside."""
        folder = self._checked_folder()
        try:
            path = (folder / given).resolve()
            files = [path / name for name in PEFT_FILES] if path.is_relative_to(folder) and path.is_dir() else [path]
            if all(file.resolve().is_relative_to(folder) and file.is_file() for file in files):
                return path
        except (OSError, ValueError, RuntimeError):
            pass
        raise ModelNotFoundError(
            f"lora_path {given!r:.200} is no adapter inside `adapter_dir`; put a PEFT folder or a .gguf file there"
        )

    def add(self, runner: Runner, name: str, path: Path, *, replaces: bool) -> None:
        with self._lock:
            self._names.check_adapter_name(runner.name, name, replaces=replaces)
            runner.add_adapter(name, path, replaces=True)
            self._names.set_adapter(runner.name, name, path)

    def remove(self, name: str, loaded: Iterable[Runner]) -> None:
        self._checked_folder()
        with self._lock:
            if not (model := self._names.adapters.get(name)):
                raise ModelNotFoundError(f"no adapter is named {name!r:.80}; see /v1/models")
            self._names.set_adapter(model, name, None)
            for runner in loaded:
                if runner.name == model and name in runner.model.adapters:
                    runner.remove_adapter(name)

    def _checked_folder(self) -> Path:
        if not self._folder:
            raise ShoalError("this server's adapters are fixed; start it with `adapter_dir`", code="forbidden")
        return self._folder
