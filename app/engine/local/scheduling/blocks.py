"""Who holds which block of the KV store, and which prefix each block stands for. No tensors."""

from array import array
from collections import OrderedDict
from hashlib import blake2b

from ..sequence import Sequence

BLOCK_TOKENS = 16


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_TOKENS)


def block_key(sequence: Sequence, index: int) -> bytes:
    """A digest of every token up to the end of a full block."""
    keys = sequence.block_keys
    while len(keys) <= index:
        tokens = array("q", sequence.tokens(len(keys) * BLOCK_TOKENS, (len(keys) + 1) * BLOCK_TOKENS))
        keys.append(blake2b((keys[-1] if keys else b"") + tokens.tobytes(), digest_size=16).digest())
    return keys[index]


class BlockPool:
    """A block that nobody holds keeps its prefix until its room is needed, least recently used first."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._holders = [0] * size
        self._empty = list(reversed(range(size)))
        self._idle: OrderedDict[int, None] = OrderedDict()
        self._by_key: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return len(self._empty) + len(self._idle)

    def allocate(self) -> int:
        if self._empty:
            block = self._empty.pop()
        else:
            block, _ = self._idle.popitem(last=False)
            del self._by_key[self._key_of.pop(block)]
        self._holders[block] = 1
        return block

    def share(self, key: bytes) -> int | None:
        """Hold the block that stands for this prefix, if there is one."""
        block = self._by_key.get(key)
        if block is not None:
            self._idle.pop(block, None)
            self._holders[block] += 1
        return block

    def publish(self, block: int, key: bytes) -> None:
        if key not in self._by_key:
            self._by_key[key] = block
            self._key_of[block] = key

    def release(self, block: int) -> None:
        self._holders[block] -= 1
        if self._holders[block]:
            return
        if block in self._key_of:
            self._idle[block] = None
        else:
            self._empty.append(block)

    def forget_prefixes(self) -> None:
        self._empty.extend(self._idle)
        self._idle.clear()
        self._by_key.clear()
        self._key_of.clear()
