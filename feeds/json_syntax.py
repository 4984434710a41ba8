"""JSON's grammar, inside kernels. Each function gives the place after what it read, or a negated fault."""

import numpy as np

from feeds.numbers import digit, read_decimal
from feeds.rows import NOT_JSON, TOO_DEEP
from lanes.kernel import Bytes, constant, inline, same_bytes, step
from lanes.limits import NESTING_MAX

QUOTE, COMMA, COLON, OPEN_OBJECT, CLOSE_OBJECT, OPEN_ARRAY, CLOSE_ARRAY = b'",:{}[]'
_BACKSLASH, _SPACE, _TAB, _CR, _LF, _U, _A = b"\\ \t\r\nua"
_ESCAPES, _ESCAPED = constant(b'"\\/bfnrt'), constant(b'"\\/\b\f\n\r\t')
NULL = constant(b"null")
_TRUE, _FALSE = constant(b"true"), constant(b"false")
# Not JSON, but Python's json module writes them. Reading them lets the other ticks of an array through.
_NAN, _INFINITY, _MINUS_INFINITY = constant(b"NaN"), constant(b"Infinity"), constant(b"-Infinity")


@inline
def peek(data: Bytes, at: int, end: int) -> int:
    return int(data[np.uint64(at)]) if at < end else -1


@inline
def skip_space(data: Bytes, at: int, end: int) -> int:
    while at < end and data[np.uint64(at)] <= _SPACE and data[at] in (_SPACE, _TAB, _CR, _LF):
        at += 1
    return at


@inline
def skip_colon(data: Bytes, at: int, end: int) -> int:
    """Pass the colon after a name. A fault in place of `at` is passed on."""
    if at < 0:
        return -NOT_JSON
    at = skip_space(data, at, end)
    return skip_space(data, at + 1, end) if peek(data, at, end) == COLON else -NOT_JSON


@inline
def has_word(word: Bytes, data: Bytes, at: int, end: int) -> bool:
    return end - at >= len(word) and same_bytes(word, 0, len(word), data, at)


@step
def skip_not_finite(data: Bytes, at: int, end: int) -> int:
    for word in (_NAN, _INFINITY, _MINUS_INFINITY):
        if has_word(word, data, at, end):
            return at + len(word)
    return -NOT_JSON


@inline
def skip_string(data: Bytes, at: int, end: int) -> tuple[int, bool]:
    """Pass the string whose opening quote is at `at`. Also tell whether it has escapes."""
    escaped = False
    at += 1
    while at < end:
        byte = data[np.uint64(at)]
        if byte == QUOTE:
            return at + 1, escaped
        if byte < _SPACE:
            break
        if byte == _BACKSLASH:
            escaped = True
            at += 1
        at += 1
    return -NOT_JSON, False


@inline
def _hex_code(data: Bytes, at: int, end: int) -> int:
    """Read the escape of one UTF-16 unit, giving -1 if there is none."""
    if end - at < 6 or data[at] != _BACKSLASH or data[at + 1] != _U:
        return -1
    code = 0
    for i in range(at + 2, at + 6):
        value, letter = digit(data, i, end), int(data[i] | 0x20) - _A
        if value < 0 and not 0 <= letter < 6:
            return -1
        code = code * 16 + (value if value >= 0 else letter + 10)
    return code


@step
def unescape(data: Bytes, start: int, end: int) -> int:
    """Rewrite the inside of a string in place, as UTF-8, and give its new end."""
    at = written = start
    while at < end:
        byte = data[at]
        code = _hex_code(data, at, end)
        if code >= 0:
            at += 6
            low = _hex_code(data, at, end)
            if 0xD800 <= code < 0xDC00 <= low < 0xE000:
                code, at = 0x10000 + ((code - 0xD800) << 10) + low - 0xDC00, at + 6
            extra = (code >= 0x80) + (code >= 0x800) + (code >= 0x10000)
            data[written] = (0xFF80 >> extra & 0xFF if extra else 0) | code >> 6 * extra
            for i in range(1, extra + 1):
                data[written + i] = 0x80 | code >> 6 * (extra - i) & 0x3F
            written += extra + 1
            continue
        if byte == _BACKSLASH:
            at, kind = at + 1, 0
            while kind < len(_ESCAPES) and _ESCAPES[kind] != data[at]:
                kind += 1
            if kind == len(_ESCAPES):
                return -NOT_JSON
            byte = _ESCAPED[kind]
        data[written] = byte
        at, written = at + 1, written + 1
    return written


@inline
def _skip_scalar(data: Bytes, at: int, end: int) -> int:
    if peek(data, at, end) == QUOTE:
        return skip_string(data, at, end)[0]
    after = read_decimal(data, at, end)[4]
    if after > at:
        return after
    for word in (NULL, _TRUE, _FALSE):
        if has_word(word, data, at, end):
            return at + len(word)
    return skip_not_finite(data, at, end)


@step
def skip_value(data: Bytes, at: int, end: int) -> int:
    """Pass any value. `objects` is a stack with one bit for each open bracket."""
    depth = objects = 0
    while True:
        if depth and objects & 1:
            at = skip_colon(data, skip_string(data, at, end)[0] if peek(data, at, end) == QUOTE else -1, end)
            if at < 0:
                return at
        byte = peek(data, at, end)
        if byte in (OPEN_OBJECT, OPEN_ARRAY):
            depth, objects, at = depth + 1, objects << 1 | (byte == OPEN_OBJECT), skip_space(data, at + 1, end)
            if depth > NESTING_MAX:
                return -TOO_DEEP
            if peek(data, at, end) != (CLOSE_OBJECT if objects & 1 else CLOSE_ARRAY):
                continue
        else:
            at = _skip_scalar(data, at, end)
            if at < 0:
                return at
        while depth:
            at = skip_space(data, at, end)
            if peek(data, at, end) != (CLOSE_OBJECT if objects & 1 else CLOSE_ARRAY):
                break
            depth, objects, at = depth - 1, objects >> 1, at + 1
        if not depth:
            return at
        if peek(data, at, end) != COMMA:
            return -NOT_JSON
        at = skip_space(data, at + 1, end)
