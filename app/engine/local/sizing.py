"""How many blocks the KV store gets, and how many slots the recurrent states."""

from collections import Counter

from ...core.errors import LoadFailed
from ...model.hardware import free_bytes
from .step import BLOCK_TOKENS, blocks_for

_CPU_BLOCK_BYTES, _CPU_SLOT_BYTES = 2**30, 2**31
_MOST_TOKENS = 2**23


def store_sizes(
    token_bytes: Counter[str], state_bytes: Counter[str], context: int, rows: int, megabytes: int | None
) -> tuple[int, int]:
    """A GPU gives most of its free memory. A CPU gives blocks 1 GiB or one whole context, and slots 2 GiB.

    Beside blocks, slots get at most half. Beyond one for each row, a quarter as many again hold saved states.
    """
    block_bytes = Counter({device: size * BLOCK_TOKENS for device, size in token_bytes.items()})
    free = {device: free_bytes(device) for device in block_bytes + state_bytes}
    room = {device: size // 2 if device == "cpu" else size * 4 // 5 for device, size in free.items()}
    slots, blocks = 0, min(rows * blocks_for(context), blocks_for(_MOST_TOKENS))
    if state_bytes:
        slots = megabytes * 2**20 // state_bytes.total() if megabytes else _fitting(room, state_bytes)
        slots //= 2 if block_bytes else 1
        if "cpu" in state_bytes and not megabytes:
            slots = min(slots, _CPU_SLOT_BYTES // state_bytes["cpu"])
        slots = max(1, min(slots, rows + rows // 4 + 1))
    taken = Counter({device: slots * size for device, size in state_bytes.items()})
    if block_bytes:
        if megabytes:
            wanted = (megabytes * 2**20 - taken.total()) // block_bytes.total()
        else:
            wanted = _fitting({device: size - taken[device] for device, size in room.items()}, block_bytes)
        if "cpu" in block_bytes and not megabytes:
            wanted = min(wanted, max(_CPU_BLOCK_BYTES // block_bytes["cpu"], blocks_for(context)))
        blocks = min(blocks, wanted)

    too_large = (megabytes or 0) * 2**20 > sum(free.values()) > 0
    if blocks < 1 or too_large or any(taken[d] + blocks * block_bytes[d] > size for d, size in free.items()):
        least, most = (block_bytes + state_bytes).total() / 2**20, sum(free.values()) / 2**20
        raise LoadFailed(f"The KV store does not fit: kv_cache_mb must lie between {least:.1f} and {most:.0f} here")
    return blocks, slots


def _fitting(room: dict[str, int], sizes: Counter[str]) -> int:
    return min(room[device] // size for device, size in sizes.items())
