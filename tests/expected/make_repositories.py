"""Writes repositories.json: `python -m tests.expected.make_repositories PATH/TO/llama.cpp`.

llama.cpp's tests list the GGUF files of real repositories, and the model and mmproj that it picks for each tag.
"""

import ast
import json
import re
import sys
from pathlib import Path

source = Path(sys.argv[1], "tests/test-model-resolution.cpp").read_text(encoding="utf-8")
table = re.search(r"real_repos\[\] = (\{.*?\n\});", source, re.DOTALL)[1]
repositories = {
    name: {
        "files": [f"{file}-00001-of-{parts[0]:05}.gguf" if parts else file for file, *parts in files],
        "picks": {tag: [model, mmproj] for tag, model, _, mmproj, *_ in plans},
    }
    for name, files, plans, _ in ast.literal_eval(re.sub("//.*", "", table).replace("{", "[").replace("}", "]"))
}
lines = (f"{json.dumps(name)}:{json.dumps(each, separators=(',', ':'))}" for name, each in repositories.items())
Path(__file__).with_name("repositories.json").write_text("{" + ",\n".join(lines) + "}\n", encoding="utf-8")
