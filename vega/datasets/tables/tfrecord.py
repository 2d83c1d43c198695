"""Reading TFRecord files of `tf.train.Example`, without TensorFlow."""

import struct
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import IO, Any

from vega.errors import InputError
from vega.lazy import require_extra

_HEADER = struct.Struct("<QI")  # a record's length, and that field's checksum
_LONGEST_RECORD = 2**26


def is_tfrecord(head: bytes) -> bool:
    """Tell whether a file's first bytes are a record's header. No text has four zero bytes there."""
    return len(head) >= _HEADER.size and head[4:8] == bytes(4) and any(head[:4])


def examples(file: IO[bytes], path: Path) -> Iterator[dict[str, Sequence[bytes | float]]]:
    """Yield each record of a TFRecord file as a dict from feature names to their values."""
    require_extra("tfrecord", f"the TFRecord file {path}", "google_crc32c", "google.protobuf")
    import google_crc32c
    from google.protobuf.message import DecodeError

    def checksum(data: bytes) -> int:
        crc = int(google_crc32c.value(data))
        return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF

    number = 0
    while header := file.read(_HEADER.size):
        number += 1
        length, expected = _HEADER.unpack(header.ljust(_HEADER.size))
        whole = expected == checksum(header[:8]) and length <= _LONGEST_RECORD
        data = file.read(length) if whole else b""
        if not whole or file.read(4) != struct.pack("<I", checksum(data)):
            raise InputError(f"{path}, record {number}: it is damaged or cut short")
        try:
            entries = _example_class().FromString(data).features.entries
        except DecodeError as error:
            raise InputError(f"{path}, record {number}: it is not a tf.train.Example") from error
        yield {e.name: e.feature.integers.values or e.feature.floats.values or e.feature.texts.values for e in entries}


@cache
def _example_class() -> Any:
    """Build the message class of `tf.train.Example`. Only the numbers and types of its fields matter on the wire."""
    from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

    field = descriptor_pb2.FieldDescriptorProto
    messages: dict[str, list[tuple[str, str | int, bool]]] = {
        "Texts": [("values", field.TYPE_BYTES, True)],
        "Floats": [("values", field.TYPE_FLOAT, True)],
        "Integers": [("values", field.TYPE_INT64, True)],
        "Feature": [("texts", "Texts", False), ("floats", "Floats", False), ("integers", "Integers", False)],
        "Entry": [("name", field.TYPE_STRING, False), ("feature", "Feature", False)],
        "Features": [("entries", "Entry", True)],
        "Example": [("features", "Features", False)],
    }
    schema = descriptor_pb2.FileDescriptorProto(name="example.proto", syntax="proto3")
    for name, fields in messages.items():
        message = schema.message_type.add(name=name)
        for number, (key, kind, repeated) in enumerate(fields, start=1):
            typed = {"type": field.TYPE_MESSAGE, "type_name": f".{kind}"} if isinstance(kind, str) else {"type": kind}
            label = field.LABEL_REPEATED if repeated else field.LABEL_OPTIONAL
            message.field.add(name=key, number=number, label=label, **typed)
    pool = descriptor_pool.DescriptorPool()
    pool.Add(schema)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Example"))
