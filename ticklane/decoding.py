"""Wires the settings and the map of symbols to the decoders."""

import contextlib
import functools
import threading
from collections.abc import Callable
from pathlib import Path

import msgspec

from feeds import kafka
from feeds.decoder import Decoder
from feeds.formats import Formats
from feeds.replaying import reread
from lanes.loading import Reread
from lanes.stamps import Stamps
from lanes.table import SeriesTable, SymbolMap
from lanes.tick import Reject
from ticklane.errors import TicklaneError
from ticklane.files import write_private
from ticklane.settings import Settings


def formats_of(settings: Settings, *, with_kafka: bool = True) -> Formats:
    for name, source in settings.sources.items():
        try:
            if source.kafka and with_kafka:
                kafka.check(source.kafka)
        except ValueError as error:
            raise TicklaneError(f"source.{name}.kafka: {error}") from None
    try:
        return Formats(settings.sources)
    except ValueError as error:
        raise TicklaneError(str(error)) from None


def rereader(table: SeriesTable, stamps: Stamps, formats: Formats) -> Callable[[list[Reject]], Reread]:
    return functools.partial(reread, Decoder(table, stamps, formats))


def saved_map(folder: Path) -> SymbolMap:
    with contextlib.suppress(OSError, msgspec.DecodeError):
        return msgspec.json.decode((folder / "map.json").read_bytes(), type=dict[str, dict[str, str]])
    return {}


def follow_map(folder: Path, table: SeriesTable) -> Callable[[SymbolMap], None]:
    """Start from the data folder's copy of the map, which serves while the store is away. Give what takes a new one."""
    table.remap(saved_map(folder))
    lock = threading.Lock()

    def take(mapping: SymbolMap) -> None:
        with lock, contextlib.suppress(OSError):
            if mapping != table.mapping:
                table.remap(mapping)
                write_private(folder / "map.json", msgspec.json.encode(mapping))

    return take
