"""The numbers that plans depend on and that other hardware would change."""

from __future__ import annotations

from dataclasses import dataclass

from sharded.stages.cost import Work

_CPU_PRICES = Work(
    additions=0.25,
    flops=0.025,
    memory_bytes=0.125,
    assembled_bytes=0.25,
    misses=10,
    file_bytes=1,
    coded_bytes=1.5,
    spilled_bytes=1,
    seeks=16_000,
    moved_bytes=0.4,
    messages=150_000,
    pieces=15_000,
    blocks=100_000,
)


@dataclass(frozen=True)
class Tuning:
    """The planner's constants, for CPUs with a local disk. Costs are in additions per element, as in `Kernel.cost`."""

    prices: Work = _CPU_PRICES
    """In nanoseconds."""
    margin: float = 0.05
    """The share of the cost that a candidate must save to replace the usual choice."""

    # Arithmetic.
    opaque_cost: int = 30
    """Of a kernel that the planner cannot see into: an FFT, a gather, a user's function."""
    complex_cost: int = 8
    """How many times as much arithmetic on complex numbers costs."""
    scan_cost: int = 4
    sort_cost: int = 2
    """For each halving of a fiber."""
    selecting_halvings: int = 4
    """A selection costs as much as this many of a sort's halvings, whatever the length."""
    sorts_of_a_part: int = 2
    """What is selected costs this many sorts, since it is also packed together, and sorted in shorter runs."""
    packing_cost: int = 8
    """What BLAS spends on each element of an operand before it multiplies."""
    broadcast_bytes: int = 16 << 10
    """Up to this size, a ufunc takes longer to broadcast an operand than to read a larger one."""
    vector_length: int = 16
    """In elements. A long side of a block is rounded up to whole vectors."""

    # Caches.
    line_bytes: int = 64
    lines_until_prefetch: int = 8
    """How many lines in a row miss the cache before the processor fetches ahead."""
    cache_loss: float = 0.3
    """Memory gets slower as this power of a block's size, beyond the usual one."""
    streamed_caches: int = 4
    """A run that stores more than this many times `cached_bytes` writes its results past the caches."""

    # Storing or recomputing.
    uses_after_one: float = 1 / 3
    """How many more runs are expected to use a value that a variable still holds, after the first that does."""
    uses_after_two: float = 2

    repeats: int = 512
    """How many times a replayed function, or the body of a loop, is expected to run."""
    serial_loops: bool = True
    """Whether one device may run a whole loop or branch for its mesh, where that costs less."""

    # Fusion.
    most_uses: int = 64
    most_sinks: int = 16
    most_operands: int = 64
    """A program holds a block of each at once, so a sum of thousands of terms would have tiny blocks."""
    recent_groups: int = 8
    """How many of the latest loops a value tries to join."""
    kin_groups: int = 512
    """How many of them a final result searches for one with the same inputs, as an optimiser's updates have."""
    fewest_rows: int = 64
    """A block must have room for this many, or a product would do too little work for each state that it merges."""

    # Blocks.
    cached_bytes: int = 8 << 20
    """A larger shard has left the caches before it is read again, so it is written past them."""
    blocks_in_cache: int = 8
    """A loop prefers to hold no more than this many blocks' worth, so that its temporaries stay in cache."""
    most_intervals: int = 64
    """The most separate intervals in which one box of a reshape may be read."""
    piece_bytes: int = 32 << 10
    """Below this, the work for each piece of a reblocked array outweighs the work on its data."""

    loose_bytes: int = 128 << 10
    """A smaller temporary takes longer to list in the store than to make."""

    # Threads.
    brief_bytes: int = 1 << 20
    """With no more scratch than this, a stage's kernels take less time than a switch of threads."""

    # Slow devices.
    lag_s: float = 0.1
    """Idle devices take blocks from one that expects to need this many more seconds for a loop, ..."""
    lag_share: float = 0.1
    """... and this part of the time that it has spent on it."""

    # The driver.
    driver_bytes: int = 256 << 20
    """The most that it keeps of small arrays and excerpts together."""
    slice_bytes: int = 512 << 10
    """What it could fetch in the time that recording, planning and running one slice takes."""
    fetch_bytes: int = 1 << 20
    """What it could fetch in the time that a fetch takes to start."""

    # Disks.
    disk_read_bytes: int = 16 << 10
    """Reading less than this from one place on a disk costs about as much as reading all of it."""
    imbalance: float = 1.25
    """How much larger a shard may become so that no cut goes through a chunk."""

    kept_chunk_bytes: int = 512 << 20
    """The most that a device spends on decoded chunks for the next batch of a loop."""

    file_threads: int = 0
    """How many threads of a device read and decode local files ahead of its loop. With none, the loop does."""

    # Object stores.
    requests: int = 32
    """How many pieces of remote files a device has in flight."""
    window_bytes: int = 256 << 20
    """What a device spends on pieces that are in flight or wait for its loop, unless they are very large."""

    # Networks.
    fan_in: int = 4
    """How many partial results one device merges at each level of a tree."""
    fetches: int = 8
    """How many small pieces a device asks for at once. Each takes a connection."""
    hop_messages: int = 8
    """A stage that waits for peers takes at least as long as this many messages, however few it has."""
    batched_bytes: int = 32 << 10
    """Partial results of up to this size together travel in one call."""
    message_bytes: int = 16 << 20
    release_bytes: int = 32 << 20
    """Temporaries that peers read are freed once they take this much, since that needs a wait for the peers."""
    trimmed_bytes: int = 256 << 10
    """From this size, it is worth keeping only the halo of a temporary's shard for them."""


TUNING = Tuning()
