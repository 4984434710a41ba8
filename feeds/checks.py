"""The rules that every tick has to meet, whatever it was read from, and the look-up of its slot."""

import numpy as np

from feeds.rows import NEGATIVE, NO_VALUE, NOT_FINITE, TIME, TOO_NEW, TOO_OLD, blame
from feeds.times import EARLIEST_NS
from lanes.kernel import AHEAD, Bytes, Int32s, Int64s, Records, kernel, prefetch
from lanes.newest import has_side
from lanes.table import NO_SLOT, Name, SeriesTable, TableFullError, UnmappedError, find_slot, home_cell
from lanes.tick import ASK, ASK_SIZE, BID, BID_SIZE, PRICE, VALUE_COUNT, Ticks
from lanes.units import DAY

# Among more new ticks than this, it pays to add one of each name and look the rest up again.
_FEW = 200


@kernel
def _check(
    ticks: Ticks, rows: Records, keys: Bytes, arrival_ns: int, index: Int64s, text: Bytes, seed: int, homes: Int32s
) -> int:
    """Stamp each tick, check it and find its slot. Give the number that are faulty or have no slot yet."""
    unsettled, last = 0, len(ticks) - 1
    for i in range(len(ticks)):
        homes[i] = 0 if rows[i]["fault"] else home_cell(index, seed, keys, rows[i]["key"], rows[i]["key_end"])
    for i in range(len(ticks)):
        prefetch(index, homes[min(i + 2 * AHEAD, last)])
        prefetch(text, index[homes[min(i + AHEAD, last)]] >> 32)
        tick, row = ticks[i], rows[i]
        tick["arrival"] = arrival_ns + i
        for column in range(VALUE_COUNT):
            value = tick["values"][column]
            blame(row, NOT_FINITE * np.isinf(value), column)
            blame(row, NEGATIVE * (value < 0 and column not in (PRICE, BID, ASK)), column)
        if np.isnan(tick["values"][PRICE]) and not has_side(tick, BID, BID_SIZE) and not has_side(tick, ASK, ASK_SIZE):
            blame(row, NO_VALUE, 0)
        blame(row, TOO_NEW * (tick["time"] > arrival_ns + DAY) + TOO_OLD * (tick["time"] < EARLIEST_NS), TIME)
        tick["slot"] = NO_SLOT if row["fault"] else find_slot(index, text, homes[i], keys, row["key"], row["key_end"])
        unsettled += tick["slot"] == NO_SLOT
    return unsettled


def _add_new_series(table: SeriesTable, ticks: Ticks, rows: Records, keys: Bytes, new: Int64s) -> dict[int, str]:
    view = memoryview(keys)
    names = [bytes(view[start:end]) for start, end in rows[["key", "key_end"]][new].tolist()]
    slots: dict[bytes, int] = {}
    refused: dict[bytes, str] = {}
    for key in dict.fromkeys(names):
        try:
            series, _, point = key.decode().partition("\0")
            slots[key] = table.resolve(Name(series, point or None))
        except UnicodeDecodeError:
            refused[key] = "symbol or point is not valid UTF-8"
        except (TableFullError, UnmappedError) as error:
            refused[key] = str(error)
    ticks["slot"][new] = [slots.get(key, NO_SLOT) for key in names]
    return {i: refused[key] for i, key in zip(new.tolist(), names, strict=True) if key in refused}


def settle(table: SeriesTable, ticks: Ticks, rows: Records, keys: Bytes, arrival_ns: int) -> dict[int, str] | None:
    """Stamp ticks from an arrival on, and give each sound one its slot. None means that all have one.

    Otherwise a row without a slot has a fault, or its reason is returned.
    """
    homes = np.empty(len(ticks), np.int32)
    if not _check(ticks, rows, keys, arrival_ns, table.index, table.text, table.seed, homes):
        return None
    if len(new := np.flatnonzero((ticks["slot"] == NO_SLOT) & (rows["fault"] == 0))) > _FEW:
        _add_new_series(table, ticks, rows, keys, new[np.sort(np.unique(homes[new], return_index=True)[1])])
        _check(ticks, rows, keys, arrival_ns, table.index, table.text, table.seed, homes)
        new = new[ticks["slot"][new] == NO_SLOT]
    return _add_new_series(table, ticks, rows, keys, new)
