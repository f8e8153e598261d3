"""Records digests of what the CPU kernels compute, for the numerics version. From the repository's root:

python -m tests.expected.make_bits  # writes bits.json, and prints the digests that recorded_bits.py must have
"""

import hashlib
import json
import sys
import tempfile
from contextlib import closing
from dataclasses import replace
from functools import partial, reduce
from pathlib import Path

import numpy as np

from shoal.backends.common.sizing import Capacity
from shoal.backends.cpu import NUMERICS_VERSION
from shoal.backends.cpu.recorded_bits import RECORDED, computed_bits
from shoal.backends.packing.formats import FORMATS
from shoal.models.spec import Layer, Model
from tests.backends.cpu import hand_built
from tests.backends.cpu.kernels import test_recurrent
from tests.backends.cpu.random_tensors import RandomTensors
from tests.backends.cpu.support import SPEC, TARGETS, TOKENS, OperatorRunner, cpu_stage, span

PATH = Path(__file__).with_name("bits.json")
# Tiles that stay in registers, whole ones, remainders, and two groups of rows.
TOKEN_COUNTS = 75, 1, 2, 3, 4, 7, 9, 14, 16, 17, 64


def digest(values):
    assert np.isfinite(values).all()
    return hashlib.sha256(values.tobytes()).hexdigest()[:16]


def matmuls(make, target):
    """Every format in each step, since an emulator takes a second to start one."""
    run, x = OperatorRunner(target, make), make.activations(TOKEN_COUNTS[0], 512)
    linears, formats = [], [*FORMATS, "Q14"]
    for format in formats:
        make.rng = np.random.default_rng(list(format.encode()))  # so that a new format changes no other's weights
        linears.append(make.linear(format, 64, 512))

    def side_by_side(ops, x):
        return reduce(lambda a, b: ops.concatenate(a, b, 1), ops.project(x, linears))

    results = [np.split(run(side_by_side, x[:count]), len(formats), axis=1) for count in TOKEN_COUNTS]
    return {format: digest(np.concatenate(parts)) for format, *parts in zip(formats, *results, strict=True)}


def prefill_and_decode(build, length, make, target):
    model, pages = build(make), length // 16 + 1
    tokens, capacity = TOKENS * pages, Capacity(pages=pages, context=16 * pages, step_tokens=length, window_limit=0)
    with closing(cpu_stage(model, threads=1, capacity=capacity, target=target)) as stage:
        rows = [stage.forward([span(tokens, a, b, range(pages))], None) for a, b in ((0, length), (length, length + 1))]
        return {"hidden states": digest(np.concatenate(rows)), "logits": digest(stage.logits(rows[1]))}


def recurrent(make, target):
    layers = tuple(Layer(mixer=mixer(make)) for mixer in test_recurrent.MIXERS.values())
    model = Model(
        spec=replace(SPEC, layers=len(layers)), embedding=make.floats(make.activations(260, 64)), layers=layers
    )
    with closing(cpu_stage(model, threads=1, capacity=test_recurrent.CAPACITY, target=target)) as stage:
        return {"hidden states": digest(stage.forward([test_recurrent.span(0, 40, None)], None))}


CASES = {
    "matmuls": matmuls,
    "shared KV": partial(prefill_and_decode, hand_built.shared_kv, 50),
    "sinks": partial(prefill_and_decode, hand_built.sinks, 150),
    "latent attention": partial(prefill_and_decode, hand_built.latent, 150),
    "long context": partial(prefill_and_decode, partial(hand_built.one_head, kv_type="f16"), 2100),
    "q8_0 KV": partial(prefill_and_decode, partial(hand_built.one_head, kv_type="q8_0"), 300),
    "recurrent": recurrent,
}


def main():
    digests = {}
    for name, case in CASES.items():
        with tempfile.TemporaryDirectory() as folder:
            digests[name] = case(RandomTensors(Path(folder)), TARGETS[0])
    before = json.loads(PATH.read_text())
    changed = [
        f"{name} ({part})"
        for name, parts in before["digests"].items()
        for part, old in parts.items()
        if digests.get(name, {}).get(part, old) != old
    ]
    models = {name: computed_bits(name, TARGETS[0], 1) for name in RECORDED}
    changed += [name for name in RECORDED if RECORDED[name] not in ("", models[name])]
    if changed and before["version"] == NUMERICS_VERSION:
        sys.exit(
            f"These changed: {', '.join(changed)}. Raise NUMERICS_VERSION in src/shoal/backends/cpu/__init__.py. "
            f"If only a case's inputs changed, delete its entry from {PATH.name}."
        )
    PATH.write_text(json.dumps({"version": NUMERICS_VERSION, "digests": digests}, indent=2) + "\n")
    print(f"RECORDED = {json.dumps(models)}")


if __name__ == "__main__":
    main()
