"""The two ways in which the store fails."""


class StoreAwayError(Exception):
    """The store cannot be used now. Waiting may cure it."""


class StoreRefusedError(Exception):
    """This daemon must not use the store, and has to stop."""


class FencedError(StoreRefusedError):
    """Another daemon has taken this one's name, and with it the right to write."""

    def __init__(self, instance: str) -> None:
        super().__init__(f"Another daemon named {instance!r} has started on this store, so this one stops.")
