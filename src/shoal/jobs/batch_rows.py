"""A batch has one endpoint and one model. This chooses them, so that a bad row never decides for the good ones."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from pathlib import Path

from shoal._errors import ModelNotFoundError, RequestError, ShoalError
from shoal.engine.hosting.registry import Registry
from shoal.jobs.formats.jsonl import ENDPOINTS, read_requests
from shoal.jobs.formats.rows import InputRow, JobInput
from shoal.jobs.formats.text_files import file_encoding


class BatchRows:
    """The rows of an uploaded file. With no `endpoint`, it is the one that most of them have."""

    def __init__(self, path: Path, endpoint: str | None, registry: Registry) -> None:
        self._path, self._encoding, self._registry = path, file_encoding(path), registry
        self._resolve = cache(self._model_or_error)
        urls = Counter([] if endpoint else (row.url for row in self._read().rows if not row.error))
        self.endpoint = endpoint or max(urls, key=urls.__getitem__, default=ENDPOINTS[0])
        self.model_error: ShoalError | None = None  # set if rows name models, and none of those can be had
        self.model = self._choose_model()

    def checked(self) -> JobInput:
        """Rows with another model or endpoint are marked as invalid."""
        input = self._read()
        return replace(input, rows=self._check(input.rows))

    def _read(self) -> JobInput:
        return read_requests(self._path, self._encoding)

    def _model_or_error(self, name: str | None) -> str | ShoalError:
        try:
            return self._registry.resolve(name)
        except (ModelNotFoundError, RequestError) as error:
            return error

    def _choose_model(self) -> str | None:
        """The first good row's. A name that is yet to be downloaded may be a slip, so then most rows decide."""
        models, first_error = Counter[str](), None
        for row in self._read().rows:
            if row.error or row.url != self.endpoint:
                continue
            if isinstance(model := self._resolve(_named_model(row)), ShoalError):
                first_error = first_error or model
            elif not models and is_downloaded(self._registry, model):
                return model
            else:
                models[model] += 1
        self.model_error = None if models else first_error
        return max(models, key=models.__getitem__, default=None)

    def _check(self, rows: Iterator[InputRow]) -> Iterator[InputRow]:
        return (replace(row, error=row.error or self._fault(row)) for row in rows)

    def _fault(self, row: InputRow) -> str | None:
        if row.url != self.endpoint:
            return f"its url is {row.url}, and the batch's endpoint is {self.endpoint}"
        if (name := _named_model(row)) is None or (model := self._resolve(name)) == self.model:
            return None
        return f"a batch has one model, and this one's is {self.model}" if isinstance(model, str) else str(model)


def is_downloaded(registry: Registry, model: str) -> bool:
    try:
        return bool(registry.downloaded_path(model))
    except ModelNotFoundError:
        return False


def _named_model(row: InputRow) -> str | None:
    name = (row.body or {}).get("model")
    return None if name is None else str(name)
