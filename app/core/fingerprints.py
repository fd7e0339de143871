"""A model's fingerprint is WEIGHTS-DESCRIPTION. Files of format version 1 hold the first part alone."""


def same_model(first: str | None, second: str | None) -> bool:
    """Where one names no description, the weights decide."""
    if first and second and not ("-" in first and "-" in second):
        return first.partition("-")[0] == second.partition("-")[0]
    return first == second
