"""Fills `prompt_template` from a row."""

from collections.abc import Collection, Mapping
from typing import Any

from ..core.errors import InvalidInput
from ..verifier.recipe import PLACEHOLDER
from .cells import as_text
from .tables import MISSING, Notes, Record, column_key


class Template:
    """One pass fills it, so that braces in a row's text stay text."""

    def __init__(self, text: str | None, notes: Notes) -> None:
        self.text = text
        self.names = list(dict.fromkeys(PLACEHOLDER.findall(text or "")))
        self._notes = notes
        self._seen: set[str] = set()

    def has(self, name: str) -> bool:
        return name in map(column_key, self.names)

    def values(self, record: Record, own: Mapping[str, str], withheld: Collection[str]) -> dict[str, str]:
        """`own` are the parts that have been read already. `withheld` columns would give the answer away."""
        found, hidden = {}, set(map(column_key, withheld))
        for name in self.names:
            if (key := column_key(name)) in own:
                found[name] = own[key]
            elif key in hidden:
                self._leave(record, name, "is this row's answer or label")
            elif (value := record.get(name)) is not MISSING:
                found[name] = _written(name, value)
                self._seen.add(name)
            elif name in self._seen:
                raise InvalidInput(f"prompt_template has {{{name}}}, which earlier rows have and this one does not")
            else:
                self._leave(record, name, "is no column")
        return found

    def filled(self, values: Mapping[str, str]) -> str:
        return PLACEHOLDER.sub(lambda found: values.get(found[1], found[0]), self.text or "")

    def _leave(self, record: Record, name: str, cause: str) -> None:
        self._notes.add(record.where, f"{{{name}}} in prompt_template {cause}, and goes to the model as it stands")


def _written(name: str, value: Any) -> str:
    if isinstance(value, list):
        return "\n".join(_written(name, item) for item in value)
    if isinstance(value, dict):
        raise InvalidInput(f"{{{name}}} is an object with {', '.join(value):.200}: name one field, as {{{name}.FIELD}}")
    return "" if value is None else as_text(name, value)
