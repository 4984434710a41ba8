"""Columns to and from SQL, in bulk."""

from typing import Any

import numpy as np
import orjson


def literal(integers: Any) -> str:
    """Spell integers as a PostgreSQL array, far faster than adapting a list."""
    return "{" + orjson.dumps(np.ascontiguousarray(integers), option=orjson.OPT_SERIALIZE_NUMPY).decode()[1:-1] + "}"
