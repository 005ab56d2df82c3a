"""Recognises a class by name. The engines share many names, but move them between releases."""


def is_a(value: object, *names: str) -> bool:
    return any(kind.__name__ in names for kind in type(value).__mro__)
