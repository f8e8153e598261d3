"""Writes manifests compactly."""

import json
import re
from collections import defaultdict
from itertools import groupby

import numpy as np

from tests.support.tiny_models.recorded import expand, token_logprobs


def rounded_logprobs(logits):
    return np.round(token_logprobs(logits), 4).tolist()


def fold(tensors):
    """Joins the names that differ only in their experts' and layers' numbers. `expand` undoes it."""
    folded = tensors
    for _ in range(2):
        groups = defaultdict(list)
        for name, entry in folded.items():
            match = re.fullmatch(r"(.*\.)(\d+)(\..*)", name)
            groups[(match[1], match[3], json.dumps(entry)) if match else (name, None, json.dumps(entry))].append(match)
        folded = {
            f"{start}{{{_runs(int(each[2]) for each in matches)}}}{end}" if end else start: json.loads(entry)
            for (start, end, entry), matches in groups.items()
        }
    assert expand(folded) == json.loads(json.dumps(tensors))
    return dict(sorted(folded.items()))


def _runs(numbers):
    runs = [[n for _, n in run] for _, run in groupby(enumerate(sorted(numbers)), lambda pair: pair[1] - pair[0])]
    return ",".join(f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs)


def write(path, manifest):
    """A line for each of its parts."""

    def text(value, is_open):
        if not is_open:
            return json.dumps(value, separators=(",", ":"))
        lines = (f'"{key}": {text(item, key == "gguf" or value is layouts)}' for key, item in value.items())
        return "{\n" + ",\n".join(lines) + "\n}"

    layouts = manifest.get("gguf")
    path.write_text(text(manifest, True) + "\n")
