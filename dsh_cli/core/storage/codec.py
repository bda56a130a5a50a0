"""Encodes a record as one line of JSON, and decodes it."""

import dataclasses
import functools
import json
import time
from collections.abc import Callable
from typing import Any

from pydantic import TypeAdapter, ValidationError
from pydantic_core import PydanticSerializationError, from_json, to_json

from dsh_cli.core.records import FORMAT_VERSION, RECORD_TYPES, Record
from dsh_cli.core.storage.migration import migrate_fields
from dsh_cli.util.text import replace_lone_surrogates

_TYPE_NAMES = {record_type: name for name, record_type in RECORD_TYPES.items()}
get_type_adapter: Callable[[Any], TypeAdapter[Any]] = functools.cache(TypeAdapter)


class NewerFormatError(ValueError):
    """The log has a format version that this release cannot read."""


def encode_record(record: Record, sequence_number: int) -> tuple[Record, bytes]:
    """Return the record as it will be read back, with any lone surrogates replaced, and its encoded line."""
    try:
        fields = {
            "type": _TYPE_NAMES[type(record)],
            "seq": sequence_number,
            "at": round(time.time(), 3),
            **vars(record),
        }
        return record, to_json(fields) + b"\n"
    except PydanticSerializationError, UnicodeError:
        sanitized_json = replace_lone_surrogates(json.dumps(dataclasses.asdict(record), ensure_ascii=False))
        return encode_record(get_type_adapter(type(record)).validate_json(sanitized_json), sequence_number)


def decode_record(line: bytes, expected_sequence_number: int | None) -> Record:
    """Return the record in `line`, validated as in `decode_timestamped_record`."""
    return decode_timestamped_record(line, expected_sequence_number)[1]


def decode_timestamped_record(line: bytes, expected_sequence_number: int | None) -> tuple[float, Record]:
    """Return the Unix time and the record in `line`. Raise ValueError with the reason if the line is invalid.

    The `seq` field is not checked if `expected_sequence_number` is None.
    """
    fields = from_json(line)
    record_type = RECORD_TYPES.get(str(fields.get("type"))) if isinstance(fields, dict) else None
    if record_type is None:
        raise ValueError("the record type is missing or unknown")
    version = fields.get("version")
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise NewerFormatError(f"the log has format version {version}, but this dsh supports up to {FORMAT_VERSION}")
    if expected_sequence_number is not None and fields.get("seq") != expected_sequence_number:
        raise ValueError(f"expected seq {expected_sequence_number}, so a line is missing or duplicated")
    try:
        record: Record = get_type_adapter(record_type).validate_python(migrate_fields(fields))
    except ValidationError as error:
        raise ValueError(f"invalid field {error.errors()[0]['loc'][0]}") from None
    timestamp = fields.get("at")
    if not isinstance(timestamp, int | float):
        timestamp = 0
    return timestamp, record
