"""GGUF files of SmolLM2, quantised by llama.cpp, or of random weights in another shape, kept in build/models."""

import ctypes
import os
from pathlib import Path

from benchmarks.support.importance import importance_matrix
from benchmarks.support.shapes import WRITERS
from shoal.checkpoints.locate import locate
from tests.support.models import write_gguf

FOLDER = Path(__file__).parents[2] / "build/models"


def gguf_file(name: str) -> Path:
    """`name` is a path, or a size and a format such as 1.7B-Q4_0, or a shape in `WRITERS`."""
    path = Path(name) if name.endswith(".gguf") else FOLDER / f"{name}.gguf"
    if path.exists():
        return path
    size, format = name.rsplit("-", 1)
    FOLDER.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(".partial")
    if name in WRITERS:
        WRITERS[name](partial)
    elif format == "F16":
        write_gguf(partial, locate(f"HuggingFaceTB/SmolLM2-{size}-Instruct"), pre="smollm")
    else:
        from benchmarks.support.peer import llama

        settings = llama.llama_model_quantize_default_params()
        settings.ftype = getattr(llama, f"LLAMA_FTYPE_MOSTLY_{format}")
        source = gguf_file(f"{size}-F16")
        if format.startswith(("IQ1", "IQ2", "IQ3")):
            matrix, entry = importance_matrix(source), llama.llama_model_imatrix_data
            floats = ctypes.POINTER(ctypes.c_float)
            entries = [entry(key.encode(), each.ctypes.data_as(floats), len(each)) for key, each in matrix.items()]
            settings.imatrix = (entry * (len(entries) + 1))(*entries)  # an empty one ends the list
        if llama.llama_model_quantize(os.fsencode(source), os.fsencode(partial), ctypes.byref(settings)):
            raise SystemExit(f"llama.cpp can't quantise to {format}")
    return partial.rename(path)
