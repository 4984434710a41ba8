"""The few best levels of each book that a FIX feed keeps up. Deleting the best level makes the next one the quote."""

from typing import Any

import numpy as np

from lanes.kernel import Bools, Records, inline, kernel, step
from lanes.table import NO_SLOT
from lanes.tick import BID, BID_SIZE, NEVER, PRICE, SIZE, Ticks

# What an entry is about. One that is EITHER has only its id to say on which side it lies.
OTHER, BOOK_BID, BOOK_ASK, EITHER, CLEAR, TRADE = range(-1, 5)
# The values of MDUpdateAction.
NEW, CHANGE, DELETE, DELETE_THROUGH, DELETE_FROM, OVERLAY = range(6)

# `message` numbers the FIX messages of one slice. `stated` is the entry's own time, if it has one.
ENTRY = np.dtype(
    [*[(name, "i8") for name in ("kind", "action", "level", "is_snapshot", "message", "stated")], ("id", "u8")]
)

DEPTH, _TRADES = 32, 16
# A level whose price is NaN is one that the feed has not told us of. `shown` is the quote as last given.
_BOOK = np.dtype(
    [
        *[(name, "f8", (2, DEPTH)) for name in ("prices", "sizes")],
        ("ids", "u8", (2, DEPTH)),
        *[(name, "i8", 2) for name in ("counts", "known", "has_shown", "by_level")],
        ("shown", "f8", (2, 2)),
        ("trades", "f8", (_TRADES, 3)),
        *[(name, "i8") for name in ("trade_time", "has_traded", "traded_in", "trade_place", "message", "emptied")],
    ]
)


@inline
def _put(book: Any, side: int, at: int, price: float, size: float, identity: Any) -> None:
    book["prices"][side, at], book["sizes"][side, at], book["ids"][side, at] = price, size, identity


@inline
def _move(book: Any, side: int, source: int, target: int) -> None:
    _put(book, side, target, book["prices"][side, source], book["sizes"][side, source], book["ids"][side, source])


@step
def _remove(book: Any, side: int, at: int) -> None:
    if 0 <= at < book["counts"][side]:
        book["counts"][side] -= 1
        for level in range(at, book["counts"][side]):
            _move(book, side, level + 1, level)


@step
def _insert(book: Any, side: int, at: int, price: float, size: float, identity: Any) -> None:
    if at < DEPTH:
        for level in range(book["counts"][side], at):
            _put(book, side, level, np.nan, np.nan, np.uint64(0))
        book["counts"][side] = min(max(book["counts"][side], at) + 1, DEPTH)
        for level in range(book["counts"][side] - 1, at, -1):
            _move(book, side, level - 1, level)
        _put(book, side, at, price, size, identity)


@inline
def _find(book: Any, side: int, identity: Any, price: float) -> int:
    """Find an entry by its id, or else by its price. A feed that gives neither has one level."""
    for at in range(book["counts"][side]):
        if book["ids"][side, at] == identity if identity else np.isnan(price) or book["prices"][side, at] == price:
            return at
    return -1


@step
def _apply(book: Any, side: int, entry: Any, price: float, size: float) -> None:
    action, at, identity = entry["action"], entry["level"] - 1, entry["id"]
    book["known"][side] |= at <= 0
    if action in (DELETE_THROUGH, DELETE_FROM):
        for _ in range(min(at + 1, DEPTH) if action == DELETE_FROM else DEPTH):
            _remove(book, side, 0)
        return
    if at < 0:
        at = _find(book, side, identity, price)
        # With no id and no level, a change of price can only be to the best entry.
        at = 0 if at < 0 and not identity and action in (CHANGE, OVERLAY) else at
        at = -1 if entry["is_snapshot"] else at
    if action != NEW and 0 <= at < book["counts"][side]:
        price = book["prices"][side, at] if np.isnan(price) else price
        size = book["sizes"][side, at] if np.isnan(size) else size
    if (
        not entry["level"]
        or action != NEW
        or (entry["is_snapshot"] and at < book["counts"][side] and np.isnan(book["prices"][side, at]))
    ):
        _remove(book, side, at)
    if action != DELETE and (entry["level"] or (not np.isnan(price) and size != 0)):
        if not entry["level"]:
            at, sign = 0, 1 if side == BOOK_BID else -1
            while at < book["counts"][side] and sign * book["prices"][side, at] >= sign * price:
                at += 1
        _insert(book, side, at, price, size, identity)


@inline
def _same(left: float, right: float) -> bool:
    return left == right or (np.isnan(left) and np.isnan(right))


@step
def _quote(book: Any, tick: Any) -> bool:
    """Make a tick the book's quote, and tell whether that has changed."""
    has_changed = False
    tick["values"][PRICE] = tick["values"][SIZE] = tick["values"][BID_SIZE] = np.nan
    for side in range(2):
        price, size = book["prices"][side, 0] if book["counts"][side] else np.nan, 0.0
        for at in range(book["counts"][side]):
            size += book["sizes"][side, at] if book["prices"][side, at] == price else 0
        if book["known"][side] or not np.isnan(price):
            is_same = _same(price, book["shown"][side, 0]) and _same(size, book["shown"][side, 1])
            has_changed |= not is_same or not book["has_shown"][side]
            tick["values"][BID + side], tick["values"][BID_SIZE + side] = price, size
            book["shown"][side, 0], book["shown"][side, 1], book["has_shown"][side] = price, size, 1
    return has_changed


@inline
def _is_new_trade(book: Any, entry: Any, message: int, price: float, size: float) -> bool:
    """Each snapshot repeats the last trades, so each is held against the one in its place in the last."""
    is_next = entry["is_snapshot"] and book["traded_in"] == message
    book["trade_place"], book["traded_in"] = min(book["trade_place"] + 1, _TRADES - 1) if is_next else 0, message
    last = book["trades"][book["trade_place"]]
    is_same = last[2] and price == last[0] and _same(size, last[1]) and entry["stated"] <= book["trade_time"]
    is_older = book["has_traded"] and NEVER < entry["stated"] < book["trade_time"]
    last[0], last[1], last[2], book["has_traded"] = price, size, 1, 1
    return not (entry["is_snapshot"] and (is_same or is_older))


@kernel
def _update(ticks: Ticks, entries: Records, books: Records, base: int, kept: Bools) -> None:
    """Keep the trades, and one quote for each message that moves a book's top. `base` makes its number unique."""
    for i in range(len(ticks)):
        if BOOK_BID <= entries[i]["kind"] <= CLEAR and ticks[i]["slot"] != NO_SLOT:
            books[ticks[i]["slot"]]["message"] = 0
    for i in range(len(ticks) - 1, -1, -1):
        if BOOK_BID <= entries[i]["kind"] <= CLEAR and ticks[i]["slot"] != NO_SLOT:
            book = books[ticks[i]["slot"]]
            kept[i], book["message"] = book["message"] != entries[i]["message"], entries[i]["message"]
    for i in range(len(ticks)):
        tick, entry = ticks[i], entries[i]
        if entry["kind"] == OTHER or tick["slot"] == NO_SLOT:
            continue
        book, price, size = books[tick["slot"]], tick["values"][PRICE], tick["values"][SIZE]
        if entry["kind"] == TRADE:
            # A trade with no time of its own is still no newer than its message.
            stated = entry["stated"] if entry["stated"] != NEVER or entry["is_snapshot"] else tick["time"]
            kept[i] = _is_new_trade(book, entry, base + entry["message"], price, size)
            book["trade_time"] = max(stated, book["trade_time"])
            continue
        if entry["kind"] == CLEAR or (entry["is_snapshot"] and book["emptied"] != base + entry["message"]):
            book["counts"][0], book["counts"][1], book["emptied"] = 0, 0, base + entry["message"]
            book["known"][0] = book["known"][1] = 1
        for side in range(2):
            if entry["kind"] == side or (entry["kind"] == EITHER and _find(book, side, entry["id"], price) >= 0):
                _apply(book, side, entry, price, size)
        kept[i] = kept[i] and _quote(book, tick)


class Books:
    """Owned by one decoder."""

    def __init__(self) -> None:
        self._books = np.zeros(0, _BOOK)
        self._messages = 0

    def update(self, ticks: Ticks, entries: Records) -> Bools:
        """Turn the entries of books into quotes, and flag the ticks that are left."""
        if (needed := int(ticks["slot"][entries["kind"] != OTHER].max(initial=0)) + 1) > len(self._books):
            known, self._books = self._books, np.zeros(2 * needed, _BOOK)
            used = np.flatnonzero(known["message"] | known["has_traded"])
            self._books[used] = known[used]
        _update(ticks, entries, self._books, self._messages, kept := np.ones(len(ticks), np.bool_))
        self._messages += int(entries["message"].max(initial=0))
        return kept
