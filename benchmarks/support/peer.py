"""llama.cpp's bare forward pass, through llama-cpp-python, with no sampling."""

import os
import random
import time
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

    def measure(self, pp: int, tg: int, pl: int) -> dict[str, float]:
        def rows(positions: range, last: int) -> list[Row]:
            return [(random.randrange(self._vocabulary), s, p, p == last) for s in range(pl) for p in positions]

        with self._context(pl, pp + tg + 1) as context:
            self._decode(context, rows(range(1), 0))  # a warm-up, which touches its buffers
            llama.llama_memory_clear(llama.llama_get_memory(context), True)
            began = time.perf_counter()
            self._decode(context, rows(range(pp), pp - 1))
            prefilled = time.perf_counter()
            for position in range(pp, pp + tg):
                self._decode(context, rows(range(position, position + 1), position))
            ended = time.perf_counter()
        return {"speed_pp": pl * pp / (prefilled - began), "speed_tg": pl * tg / (ended - prefilled)}

    def logits(self, tokens: list[int]) -> np.ndarray:
        """[tokens, vocabulary], for at most 512 tokens."""
        with self._context(1, len(tokens)) as context:
            self._decode(context, [(token, 0, position, True) for position, token in enumerate(tokens)])
            return np.ctypeslib.as_array(llama.llama_get_logits(context), (len(tokens), self._vocabulary)).copy()

    @contextmanager
    def _context(self, sequences: int, length: int) -> Iterator[Any]:
        settings = llama.llama_context_default_params()
        settings.n_seq_max, settings.n_ctx = sequences, sequences * length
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
