"""The block pool of the paged KV cache, with the prefix cache that finds blocks again by their contents.

A block is free, held by one or more sequences, or idle: held by nobody, but still known by its hash until its
room is needed. Idle blocks that nobody is likely to want, such as the middle of a window's past, are the first to go.
"""

from collections import OrderedDict


class BlockPool:
    def __init__(self, numbers: range, max_idle_blocks: int) -> None:
        self._max_idle_blocks = max_idle_blocks
        self.capacity = len(numbers)
        # A shard's memory is touched only as blocks are used, so returned blocks go out before new ones.
        self._unused = numbers
        self._returned: list[int] = []
        self._holders: dict[int, int] = {}
        self._idle: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._unwanted: OrderedDict[int, None] = OrderedDict()  # some of those, likewise
        self._block_of_hash: dict[bytes, int] = {}
        self._hash_of_block: dict[int, bytes] = {}

    @property
    def num_held(self) -> int:
        return len(self._holders)

    @property
    def num_idle(self) -> int:
        return len(self._idle)

    @property
    def num_available(self) -> int:
        return len(self._unused) + len(self._returned) + len(self._idle)

    def is_held(self, block: int) -> bool:
        return block in self._holders

    def find(self, block_hash: bytes) -> int | None:
        return self._block_of_hash.get(block_hash)

    def allocate(self) -> int:
        if not self._returned and not self._unused:
            self._evict()
        if self._returned:
            block = self._returned.pop()
        else:
            block, self._unused = self._unused[0], self._unused[1:]
        self._holders[block] = 1
        return block

    def share(self, block: int) -> None:
        """Take hold of a block that `find` returned."""
        self._idle.pop(block, None)
        self._unwanted.pop(block, None)
        self._holders[block] = self._holders.get(block, 0) + 1

    def publish(self, block: int, block_hash: bytes) -> None:
        """Make a held block findable. If an equal one already is, this one stays private."""
        if self._block_of_hash.setdefault(block_hash, block) == block:
            self._hash_of_block[block] = block_hash

    def release(self, blocks: list[int], are_wanted: bool = True) -> None:
        # A block is useless without those before it, so a sequence's last block is the first to be evicted.
        for block in reversed(blocks):
            self._holders[block] -= 1
            if self._holders[block]:
                continue
            del self._holders[block]
            if block in self._hash_of_block:
                self._idle[block] = None
                if not are_wanted:
                    self._unwanted[block] = None
            else:
                self._returned.append(block)
        while len(self._idle) > self._max_idle_blocks:
            self._evict()

    def _evict(self) -> None:
        block, _ = (self._unwanted or self._idle).popitem(last=False)
        self._idle.pop(block, None)
        del self._block_of_hash[self._hash_of_block.pop(block)]
        self._returned.append(block)
