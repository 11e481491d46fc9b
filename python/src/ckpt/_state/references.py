"""Values that are not data: code in an object's state_dict, and pickles that refer to the live state."""

import base64
import functools
import inspect
import io
import pickle

from .._arrays.view import Unsupported
from .object_kind import Surveyed
from .values import Node, Value, encode_bytes


def name_of_code(value: Value) -> str | None:
    """Returns None for all but functions, methods and classes."""
    while isinstance(value, functools.partial):
        value = value.func
    return value.__qualname__ if inspect.isroutine(value) or inspect.isclass(value) else None


def encode_pickle(value: Value, survey: Surveyed) -> Node:
    """The state's own objects and parameters stay out of it, or a load would hand back copies of them."""

    class Pickler(pickle.Pickler):
        def persistent_id(self, part: Value) -> str | None:
            return survey.path_of(part) if part is not value and survey.is_saved_by_itself(part) else None

    file = io.BytesIO()
    Pickler(file).dump(value)
    return {"$pickle": encode_bytes(file.getvalue())}


def decode_pickle(text: str, survey: Surveyed) -> Value:
    class Unpickler(pickle.Unpickler):
        def persistent_load(self, path: str) -> Value:
            found = survey.objects.get(path, survey.arrays.get(path))
            if found is None:
                raise Unsupported(f"pickled with a reference to {path}, which must be loaded with it")
            return found

    return Unpickler(io.BytesIO(base64.b64decode(text))).load()
