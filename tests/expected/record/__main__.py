"""Records what transformers and llama.cpp give for each tiny case, and each published model's tensors.

From the repository's root, with torch, transformers, llama-cpp-python, ml_dtypes and the converter's needs installed:

    python -m tests.expected.record PATH/TO/llama.cpp [PATTERN ...]

It also checks Shoal, run by --python, on the very files that llama.cpp's converter writes.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import traceback
from fnmatch import fnmatch
from pathlib import Path

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("llama_cpp", type=Path, help="llama.cpp's source")
parser.add_argument("patterns", nargs="*", default=["*"], help="of the names to record")
parser.add_argument("--python", default=".venv/bin/python", help="an interpreter that has Shoal")
parser.add_argument("--keep", type=Path, help="a folder to leave the checkpoints in")
args = parser.parse_args()
sys.path[:0] = [str(args.llama_cpp), str(args.llama_cpp / "gguf-py")]  # the converter needs its own gguf package

from tests.expected.record import attention_cases, from_llama_cpp, from_transformers, hybrid_cases  # noqa: E402
from tests.expected.record.manifests import write  # noqa: E402
from tests.support.tiny_models import recorded  # noqa: E402


def chosen(entries):
    return {name: entry for name, entry in entries.items() if any(fnmatch(name, each) for each in args.patterns)}


def record(name, case, root):
    """Returns what Shoal should give on each file."""
    manifest = from_transformers.describe(case, root / f"{name}.saved")
    folder = recorded.write_safetensors(root / name, manifest)
    manifest |= {"logprobs": from_transformers.logprobs(folder, case), "gguf": {}}
    checks = [(str(folder), "transformers", manifest["logprobs"], 0.003)]
    for key, layout in case.gguf.items():
        converted = from_llama_cpp.convert(folder, root / f"{name}.{key}.gguf", layout)
        if not layout.edit:
            checks.append((str(converted), "transformers", manifest["logprobs"], layout.tolerance))
            checks.append((str(converted), "llama.cpp", from_llama_cpp.logprobs(converted), layout.tolerance))
        file = manifest["gguf"][key] = from_llama_cpp.describe(converted, layout.edit)
        seeded = recorded.write_gguf(root / f"{name}.{key}.seeded.gguf", manifest, key)
        file["logprobs"] = from_llama_cpp.logprobs(seeded)
        checks.append((str(seeded), "llama.cpp", file["logprobs"], layout.tolerance))
    write(recorded.MANIFESTS / f"{name}.json", manifest)
    return [] if name.startswith("example/") else checks  # only docs/families.md has that family


with tempfile.TemporaryDirectory() as temporary:
    checks, failed = [], []
    for name, case in chosen(hybrid_cases.CASES | attention_cases.CASES).items():
        try:
            checks += record(name, case, args.keep or Path(temporary))
        except Exception:
            traceback.print_exc(limit=-3)
            failed.append(name)
    for name, model in chosen(hybrid_cases.PUBLISHED | attention_cases.PUBLISHED).items():
        write(recorded.PUBLISHED / f"{name}.json", from_transformers.describe_published(model))
    listed = (args.keep or Path(temporary)) / "checks.json"
    listed.write_text(json.dumps(checks))
    status = subprocess.run([args.python, "-m", "tests.expected.record.check", listed]).returncode
    sys.exit(f"not recorded: {', '.join(failed)}" if failed else status)
