"""CSV that is safe to open in a spreadsheet."""


def as_text(value: str) -> str:
    """Keep a spreadsheet from running text as a formula."""
    return f"'{value}" if value.startswith(("=", "+", "-", "@", "\t", "\r")) else value
