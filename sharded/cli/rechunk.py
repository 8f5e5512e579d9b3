"""Copy an array into a Zarr store with other chunks.

It stays inside the memory limit whatever the two chunk shapes are. A failure leaves DST as it was.
"""

from __future__ import annotations

import argparse

import sharded as sh
from sharded import storage
from sharded.cli import options
from sharded.sizes import format_bytes
from sharded.storage.remote.credentials import without_credentials


def _chunk_shape(text: str) -> tuple[int, ...]:
    try:
        return tuple(map(int, text.split(",")))
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected lengths such as 1024,32,-1, not {text!r}") from None


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="SRC", help=options.FILE_HELP)
    parser.add_argument("target", metavar="DST", help="the Zarr array to write; it may be SRC")
    parser.add_argument(
        "--chunks", type=_chunk_shape, required=True, metavar="N,N,...", help="a length for each axis; -1 is all of it"
    )
    parser.add_argument("--resume", action="store_true", help="go on where an earlier run with --resume stopped")
    options.add_variable_option(parser)
    options.add_device_options(parser)


def run(arguments: argparse.Namespace) -> int:
    _, shape, dtype = options.describe_source(arguments.source, arguments.name)
    if not arguments.resume:  # in a bucket, the trial might need the keys of the draft
        options.check_target(arguments.target, shape, dtype, arguments.chunks)
    with options.start_devices(arguments):
        x = sh.load(arguments.source, arguments.name)
        sh.save(arguments.target, x, chunks=arguments.chunks, resume=arguments.resume)
        chunks = storage.open_array(arguments.target).stored_chunks
        target = without_credentials(arguments.target)
        print(f"wrote {target}: {x.shape} {x.dtype}, {format_bytes(x.nbytes)}, in chunks of {chunks}")
    return 0
