"""What the tests of resuming save, and how they stop a save part of the way."""

import contextlib
import itertools

import pytest
from zarr.codecs import Crc32cCodec

import sharded as sh
from sharded.array import node_of
from sharded.files import _manifest
from sharded.storage.resuming.journal import Journaled
from tests.harness import counted, normal, use

DATA = normal(94, 2048)
DATA[8:16] = 0
ROW = DATA[0].nbytes
BLOCK = 4 * ROW
CHUNKS = {"chunks": (4, -1)}
KINDS = {
    "a.zarr": CHUNKS,
    "a.npy": {},
    "v2.zarr": {"zarr_format": 2, **CHUNKS},
    "shards.zarr": {"chunks": (2, 512), "shards": (4, -1)},
    "through.zarr": {"compressors": [Crc32cCodec()], **CHUNKS},
    "group.zarr": {"name": "deep/x", **CHUNKS},
}


def start(devices=1):
    use(devices=devices, block_bytes=BLOCK)


@contextlib.contextmanager
def at_block(number, action):
    """Does something in place of writing that block, once the earlier ones are stored."""
    write, counter = Journaled.write, itertools.count()

    def acting(self, box, data, uploads):
        if self.number == 0 and next(counter) == number:
            while uploads._pending:
                uploads._wait()
            action(uploads)
        write(self, box, data, uploads)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Journaled, "write", acting)
        yield


def fail(uploads):
    raise ZeroDivisionError


def stop(path, x, blocks=10, **options):
    with at_block(blocks, fail), pytest.raises(ZeroDivisionError):
        sh.save(path, x, resume=True, **options)


def rows_read(path, x, resume=True, **options):
    return counted(lambda: sh.save(path, x, resume=resume, **options)).bytes_read // ROW


def draft_in(folder):
    (draft,) = folder.glob(".*draft*")
    return draft / "work"


def identity(x):
    return _manifest([node_of(x)], True)
