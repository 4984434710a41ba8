"""How far an input has been stored."""

from collections.abc import Mapping

import numpy as np

from lanes.kernel import Bools, Int64s


class Cursors:
    """An input's position for each share of the series, under any count of lanes. Positions start at 1."""

    def __init__(self, positions: Mapping[str, int], prefix: str = "") -> None:
        shares = {name.removeprefix(prefix): at for name, at in positions.items() if name.startswith(prefix)}
        counts = {int(share.partition("/")[2]) for share in shares}
        self._layouts = [np.array([shares.get(f"{lane}/{lanes}", 0) for lane in range(lanes)]) for lanes in counts]
        self.furthest = max(shares.values(), default=0)
        # Everything up to here is stored.
        self.complete = max((int(layout.min()) for layout in self._layouts), default=0)

    def unstored(self, identities: Int64s, positions: Int64s) -> Bools:
        new = np.ones(len(positions), np.bool_)
        for layout in self._layouts:
            new &= positions > layout[identities % len(layout)]
        return new
