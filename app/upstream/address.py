"""`NAME=MODEL@URL`."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass

import httpx

from ..core.errors import InvalidInput

_ENTRY = re.compile(r"([A-Za-z0-9][A-Za-z0-9_-]{0,63})=(\S+?)@(https?://[^\s?#]+)")


@dataclass(frozen=True)
class Address:
    name: str
    model: str
    url: str

    @property
    def key_variable(self) -> str:
        return f"LASTTOKEN_UPSTREAM_{self.name.upper().replace('-', '_')}_KEY"

    @property
    def key(self) -> str:
        return os.environ.get(self.key_variable, "").strip()


def read_addresses(entries: Iterable[str]) -> dict[str, Address]:
    """No message repeats a URL, which may hold a secret."""
    addresses: dict[str, Address] = {}
    for number, entry in enumerate(entries, 1):
        if not (found := _ENTRY.fullmatch(entry.strip())):
            example = "big=gpt-4o@https://api.openai.com/v1"
            raise InvalidInput(f"entry {number} must be NAME=MODEL@URL with no query, as in {example}", "upstream")
        address = Address(found[1], found[2], found[3].rstrip("/").removesuffix("/chat/completions"))
        try:
            url = httpx.URL(address.url)
        except httpx.InvalidURL:
            url = httpx.URL()
        if not url.host or (url.port or 0) > 65535:
            raise InvalidInput(f"the URL of {address.name} has no valid host and port", "upstream")
        if url.userinfo:
            raise InvalidInput(f"give the key of {address.name} in {address.key_variable}, not in its URL", "upstream")
        if not (address.key.isascii() and address.key.isprintable()):
            raise InvalidInput(f"{address.key_variable} holds characters that no key has", "upstream")
        if address.name.casefold() == "local":
            raise InvalidInput("the name local stands for this server's own model", "upstream")
        if any(other.key_variable == address.key_variable for other in addresses.values()):
            raise InvalidInput(f"the name {address.name} is given twice", "upstream")
        addresses[address.name] = address
    return addresses
