"""Who holds which block of a store, and which prefix each block stands for."""

from array import array
from collections import OrderedDict
from hashlib import blake2b

from ..sequence import Sequence
from ..step import BLOCK_TOKENS


def prefix_key(sequence: Sequence, end: int) -> bytes:
    """A digest of a sequence's first `end` tokens."""
    keys, whole = sequence.block_keys, end // BLOCK_TOKENS

    def digest(block: int, end: int) -> bytes:
        tokens = array("q", sequence.tokens(block * BLOCK_TOKENS, end))
        return blake2b((keys[block - 1] if block else b"") + tokens.tobytes(), digest_size=16).digest()

    while len(keys) < whole:
        keys.append(digest(len(keys), (len(keys) + 1) * BLOCK_TOKENS))
    return digest(whole, end) if end % BLOCK_TOKENS else keys[whole - 1]


class BlockPool:
    """A block that nobody holds keeps its prefix until its room is needed, least recently used first.

    A block is 16 tokens of the KV store, or one slot of the recurrent states.
    """

    def __init__(self, size: int) -> None:
        self.size = size
        self.holders = [0] * size
        self._empty = list(reversed(range(size)))
        self._idle: OrderedDict[int, None] = OrderedDict()
        self._by_key: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}
        self._copies: dict[int, int | None] = {}

    @property
    def free(self) -> int:
        return len(self._empty) + len(self._idle)

    def allocate(self) -> int:
        if self._empty:
            block = self._empty.pop()
        else:
            block, _ = self._idle.popitem(last=False)
            del self._by_key[self._key_of.pop(block)]
        self.holders[block] = 1
        return block

    def find(self, key: bytes) -> int | None:
        return self._by_key.get(key)

    def hold(self, block: int) -> None:
        self._idle.pop(block, None)
        self.holders[block] += 1

    def publish(self, block: int, key: bytes) -> None:
        """A block that has filled up since it was published trades its key for the longer prefix's."""
        if key not in self._by_key:
            self._by_key.pop(self._key_of.get(block, b""), None)
            self._by_key[key], self._key_of[block] = block, key

    def release(self, block: int) -> None:
        self.holders[block] -= 1
        if self.holders[block]:
            return
        if block in self._key_of:
            self._idle[block] = None
        else:
            self._empty.append(block)

    def touch(self, block: int | None) -> None:
        if block is not None and block in self._idle:
            self._idle.move_to_end(block)

    def copy(self, source: int | None, target: int) -> None:
        """Notes a copy for the runner to make before the next step. None is all zeros."""
        self.touch(source)
        self._copies[target] = None if source is None else self._copies.get(source, source)

    def take_copies(self) -> dict[int, int | None]:
        copies, self._copies = self._copies, {}
        return copies

    def forget_prefixes(self) -> None:
        self._empty.extend(self._idle)
        self._idle.clear()
        self._by_key.clear()
        self._key_of.clear()
