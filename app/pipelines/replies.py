"""Replies kept beside an output until it is written, so that a resumed run asks for none of them again."""

import hashlib
import json
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ..client.connection import Body
from ..core.errors import Conflict
from ..core.files import atomic_write
from .context import Context

Predict = Callable[[Body], Body]


def replies_folder(output: Path) -> Path:
    return output.with_name(f".{output.name}.parts")


@contextmanager
def keeping_replies(output: Path, context: Context, predict: Predict, depends_on: Any = None) -> Iterator[Predict]:
    """A reply is named by its request, its model and `depends_on`, so it is never taken for another's."""
    folder, info = replies_folder(output), context.predictor.info()
    if not context.resume:
        shutil.rmtree(folder, ignore_errors=True)

    def kept(body: Body) -> Body:
        key = json.dumps([info["fingerprint"], info["dtype"], depends_on, body], sort_keys=True)
        if (path := folder / hashlib.sha256(key.encode()).hexdigest()).exists():
            return json.loads(path.read_bytes())
        reply = predict(body)
        if any(reply.get(name, info[name]) != info[name] for name in ("fingerprint", "dtype")):
            raise Conflict(f"The server changed from {info['model']} in {info['dtype']} to another model or precision")
        with atomic_write(path) as file:
            file.write(json.dumps(reply).encode())
        return reply

    yield kept
    shutil.rmtree(folder, ignore_errors=True)
