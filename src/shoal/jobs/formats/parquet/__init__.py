"""Parquet, in and out. The modules here need the extra, so they are imported only after `check_installed`."""

from importlib.util import find_spec

from shoal.jobs.formats.rows import JobError


def check_installed() -> None:
    if not find_spec("pyarrow"):
        raise JobError("Parquet needs pyarrow; run `pip install '.[parquet]'` in Shoal's folder")
