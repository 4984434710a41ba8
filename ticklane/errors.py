"""The error that users see."""


class TicklaneError(Exception):
    """Something failed for a reason that the message names."""
