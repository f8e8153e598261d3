"""On the real repositories that llama.cpp's tests list."""

import json
from pathlib import Path

from shoal.checkpoints.gguf_file import part_names, rank_mmproj
from shoal.checkpoints.remote.tags import choose_gguf, gguf_heads, gguf_models, tags_of

REPOSITORIES = json.loads((Path(__file__).parents[2] / "expected/repositories.json").read_bytes())
FILES = {name: [part for file in each["files"] for part in part_names(file)] for name, each in REPOSITORIES.items()}
SNAPSHOT = Path("/cache/models--a--b/snapshots/c")


def test_each_tag_picks_llama_cpps_file_unless_that_is_a_draft():
    others = []
    for name, files in FILES.items():
        for tag, (model, mmproj) in REPOSITORIES[name]["picks"].items():
            if (choose_gguf(files, tag) or "") != model:
                others.append(model.partition("/")[0])
            elif model:
                assert bool(rank_mmproj(SNAPSHOT / model, (SNAPSHOT / file for file in files))) == bool(mmproj)
    assert len(FILES) == 172 and sorted(others) == [*["MTP"] * 3, *["draft"] * 2, *["speculative"] * 2]


def test_every_model_and_head_has_a_tag_that_picks_it():
    for files in FILES.values():
        tags = tags_of(files)
        assert {Path(file).name for file in tags.values()} == {Path(file).name for file in gguf_models(files)}
        assert all(choose_gguf(files, tag) == file for tag, file in (tags | gguf_heads(files)).items())
