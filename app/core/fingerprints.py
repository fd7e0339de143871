"""A model's fingerprint is WEIGHTS-DESCRIPTION-PROMPTS. Older files hold the first part alone, or the first two."""


def same_model(first: str | None, second: str | None) -> bool:
    """The parts that both have decide."""
    if not (first and second):
        return first == second
    return all(ours == theirs for ours, theirs in zip(first.split("-"), second.split("-"), strict=False))
