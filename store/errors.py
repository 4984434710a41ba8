"""The two ways in which the store fails."""


class StoreAwayError(Exception):
    """The store cannot be used now. Waiting may cure it."""


class StoreRefusedError(Exception):
    """This daemon must not use the store, and has to stop."""


class FencedError(StoreRefusedError):
    """Another daemon has taken this one's name, and with it the right to write."""

    def __init__(self, instance: str) -> None:
        super().__init__(f"Another daemon named {instance!r} has started on this store, so this one stops.")


class OccupiedError(StoreRefusedError):
    """Another run is writing the store. `daemons` names those that are not just loading files."""

    def __init__(self, applications: list[str]) -> None:
        super().__init__("Another process is writing this store.")
        self.daemons = sorted({name.split()[1] for name in applications if name.endswith(" keep")})
