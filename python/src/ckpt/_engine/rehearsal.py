"""The calls to a `ckpt rehearse` above this process."""

import json
import os
import socket

from .._errors import UsageError
from .._types import Message
from .roots import absolute_root, identity

_VARIABLE = "CKPT_REHEARSAL"


def is_on() -> bool:
    return bool(os.environ.get(_VARIABLE))


def place(root: str | os.PathLike[str], *, writes: bool) -> str:
    """Returns the absolute root. In a rehearsal, one that the trainer writes to is a scratch folder."""
    root = absolute_root(root)
    if not is_on():
        return root
    scratch: str = call({"root": {"name": ascii(identity(root)), "writes": writes}})["scratch"]
    return root if not scratch or identity(root).startswith(os.environ[_VARIABLE] + os.sep) else scratch


def call(request: Message) -> Message:
    """The variable alone proves nothing: a shell or a job script may have kept it."""
    try:
        with socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(None)
            connection.connect(os.path.realpath(os.path.join(os.environ[_VARIABLE], "socket")))
            with connection.makefile("rwb") as stream:
                stream.write(json.dumps(request | {"pid": os.getpid()}).encode())
                stream.flush()
                reply: Message = json.loads(stream.readline() or b'{"refusal": "it has ended"}')
    except OSError as error:
        reply = {"refusal": f"it cannot be reached: {error}"}
    if refusal := reply.get("refusal"):
        raise UsageError(f"{_VARIABLE} names a rehearsal, but {refusal}. For a real run, unset that variable")
    return reply
