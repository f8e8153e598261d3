"""llama.cpp's logits and quantiser, through llama-cpp-python."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import llama_cpp as llama
import numpy as np

_BATCH = 512
_SILENCE = llama.llama_log_callback(lambda *_: None)

llama.llama_log_set(_SILENCE, None)
llama.llama_backend_init()
if not any(f"{name} = 1" in llama.llama_print_system_info().decode() for name in ("AVX2", "NEON")):
    raise SystemExit("this build of llama.cpp has no vector instructions; let pip compile llama-cpp-python")

Row = tuple[int, int, int, bool]  # token, sequence, position, and whether its logits are wanted


class LlamaCpp:
    def __init__(self, path: Path, threads: int) -> None:
        self._model = llama.llama_model_load_from_file(os.fsencode(path), llama.llama_model_default_params())
        if not self._model:
            raise SystemExit(f"llama.cpp can't load {path}")
        self._vocabulary = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(self._model))
        self._threads = threads
        self._batch = llama.llama_batch_init(_BATCH, 0, 1)

    def close(self) -> None:
        llama.llama_batch_free(self._batch)
        llama.llama_model_free(self._model)

    def logits(self, tokens: list[int]) -> np.ndarray:
        """[tokens, vocabulary], for at most 512 tokens."""
        with self._context(len(tokens)) as context:
            self._decode(context, [(token, 0, position, True) for position, token in enumerate(tokens)])
            return np.ctypeslib.as_array(llama.llama_get_logits(context), (len(tokens), self._vocabulary)).copy()

    @contextmanager
    def _context(self, length: int) -> Iterator[Any]:
        settings = llama.llama_context_default_params()
        settings.n_ctx = length
        settings.n_threads = settings.n_threads_batch = self._threads
        context = llama.llama_init_from_model(self._model, settings)
        try:
            yield context
        finally:
            llama.llama_free(context)

    def _decode(self, context: Any, rows: list[Row]) -> None:
        batch = self._batch
        for start in range(0, len(rows), _BATCH):
            batch.n_tokens = min(_BATCH, len(rows) - start)
            for i, row in enumerate(rows[start : start + _BATCH]):
                batch.token[i], batch.seq_id[i][0], batch.pos[i], batch.logits[i] = row
                batch.n_seq_id[i] = 1
            if llama.llama_decode(context, batch):
                raise SystemExit("llama_decode failed")
        llama.llama_synchronize(context)
