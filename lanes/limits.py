"""Bounds on what a producer may send. docs/feeding.md states them."""

SOURCE_BYTES_MAX = 64
SYMBOL_BYTES_MAX = 128
POINT_BYTES_MAX = 64
SOURCES_MAX = 1_000
# A curve's changed points go out in one message, and this many fit a broker's default payload limit.
POINTS_MAX = 2_000
# The largest max_payload that NATS recommends.
MESSAGE_BYTES_MAX = 8 << 20
INFLATED_BYTES_MAX = 64 << 20
MESSAGE_TICKS_MAX = 250_000
NESTING_MAX = 32
