"""Keeps strangers' text from acting on a terminal."""


def printable(text: object) -> str:
    """Escape control and direction characters. Request ids and model names come from users."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in str(text))
