"""Writes models into a store as Ollama does: a manifest that lists blobs by their SHA-256."""

import hashlib
import json
from pathlib import Path

import gguf

from tests.support.models import finish_gguf


def add_model(store, name, *, renderer=None, runners=None, **layers):
    """`name` is HOST/NAMESPACE/MODEL/TAG, or its last two. A layer is a file, text, or a value to store as JSON.

    With `runners`, it has Ollama 0.40's layout. Only the last of those runners' manifests is pulled.
    """

    def blob(media_type, value):
        text = value if isinstance(value, str | Path) else json.dumps(value)
        data = text.read_bytes() if isinstance(text, Path) else text.encode()
        digest = hashlib.sha256(data).hexdigest()
        (store / "blobs").mkdir(parents=True, exist_ok=True)
        (store / f"blobs/sha256-{digest}").write_bytes(data)
        return {"mediaType": media_type, "digest": f"sha256:{digest}", "size": len(data)}

    manifest = {
        "schemaVersion": 2,
        "mediaType": "application/vnd.docker.distribution.manifest.v2+json",
        "config": blob(
            "application/vnd.docker.container.image.v1+json", {"model_format": "gguf", "renderer": renderer}
        ),
        "layers": [blob(f"application/vnd.ollama.image.{kind}", value) for kind, value in layers.items()] or None,
    }
    if runners is not None:
        children = [{"digest": "sha256:" + "0" * 64, "runner": runner} for runner in runners]
        if children:
            children[-1] |= blob(manifest["mediaType"], manifest)
        digest = blob("", {"schemaVersion": 2, "manifests": children} if children else manifest)["digest"]
        path = store / "manifests-v2/ollama.com/library" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.symlink_to("../../../../blobs/" + digest.replace(":", "-"))
        return path
    path = store / "manifests" / ("registry.ollama.ai/library" if name.count("/") == 1 else "") / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(manifest))
    return path


def rewritten(source, path, architecture=None, *, keys=(), tensors=lambda tensors: tensors):
    """A copy of a GGUF file. `keys` sets metadata, with * for the architecture, and None drops a key."""
    reader = gguf.GGUFReader(source)
    old = reader.fields["general.architecture"].contents()
    out = gguf.GGUFWriter(path, architecture or old)
    fields = {name: field for name, field in reader.fields.items() if not name.startswith(("GGUF.", "general.arch"))}
    values = {name.replace(f"{old}.", "*."): field.contents() for name, field in fields.items()} | dict(keys)
    for key, value in values.items():
        if value is not None:
            out.add_key_value(key.replace("*", architecture or old), value, gguf.GGUFValueType.get_type(value))
    kinds = {id(tensor.data): tensor.tensor_type for tensor in reader.tensors}
    for name, data in tensors({tensor.name: tensor.data for tensor in reader.tensors}).items():
        out.add_tensor(name, data, raw_dtype=kinds.get(id(data)))
    finish_gguf(out)
    return path
