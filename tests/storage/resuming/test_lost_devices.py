"""A save that loses a device keeps its finished chunks."""

import contextlib
import os

import numpy as np
import pytest

import sharded as sh
from sharded.runtime import scheduler, session
from sharded.runtime.backend import DeviceLostError
from sharded.storage.resuming.journal import Journaled
from tests.runtime.mortal_backend import MortalBackend
from tests.storage.resuming.saves import (
    BLOCK,
    CHUNKS,
    DATA,
    KINDS,
    at_block,
)


@pytest.fixture
def losing(source, stopped, monkeypatch):
    """A `with` block in which the only device is lost as it begins some block."""
    monkeypatch.setattr(scheduler, "_start_backend", lambda own: MortalBackend(scheduler._WorkerFactory(own), 1))
    sh.init(1, split_above=0, block_bytes=BLOCK)

    def lose(uploads):
        session.current().dispatcher.backend.lose(0)
        raise DeviceLostError(0, "it was unplugged")

    return lambda number: at_block(number, lose)


@pytest.fixture
def writes(monkeypatch):
    """The rows of each block that is computed to be written."""
    rows, write = [], Journaled.write
    monkeypatch.setattr(Journaled, "write", lambda self, box, *own: rows.extend(box[0]) or write(self, box, *own))
    return rows


@pytest.mark.parametrize("resume", [False, True])
@pytest.mark.parametrize("name", ["a.zarr", "a.npy", "through.zarr"])
def test_a_lost_device_costs_only_its_unfinished_chunks(source, tmp_path, losing, writes, name, resume):
    with losing(10):
        sh.save(tmp_path / name, sh.map_blocks(np.negative, sh.load(source)), resume=resume, **KINDS[name])
    assert sh.stats().recoveries == 1
    assert writes == list(range(94))
    assert np.array_equal(sh.load(tmp_path / name), -DATA)
    assert os.listdir(tmp_path) == [name]


@pytest.mark.parametrize("is_stuck", [False, True])
def test_a_save_outlasts_any_losses_while_it_gets_on(source, tmp_path, losing, monkeypatch, is_stuck):
    calls, write = [], Journaled.write

    def write_or_be_lost(self, box, *others):
        calls.append(box)
        if box[0].start > 40 if is_stuck else len(calls) % 4 == 0:
            session.current().dispatcher.backend.lose(0)
            raise DeviceLostError(0, "it was unplugged")
        return write(self, box, *others)

    monkeypatch.setattr(Journaled, "write", write_or_be_lost)
    with pytest.raises(DeviceLostError, match="Gave up") if is_stuck else contextlib.nullcontext():
        sh.save(tmp_path / "a", sh.load(source) + 1, **CHUNKS)
        assert sh.stats().recoveries > 3 and np.array_equal(sh.load(tmp_path / "a"), DATA + 1)


def test_a_bucket_needs_no_journal_for_that(source, s3, losing):
    with losing(5):
        sh.save(s3.url("a"), sh.load(source)[:32] + 1, storage_options=s3.options, **CHUNKS)
    puts = [request.path for request in s3.requests if request.method == "PUT" and "saves" not in request.path]
    assert len(puts) == len(set(puts)) == 9
    assert not any("journal" in request.path for request in s3.requests)


def noise(x):
    return np.random.default_rng().random(x.shape)


@pytest.mark.parametrize("is_held", [False, True])
def test_a_random_function_is_not_mixed_with_a_mean_of_other_calls(source, tmp_path, losing, writes, is_held):
    x = sh.map_blocks(noise, sh.load(source)).block_until_ready() if is_held else sh.map_blocks(noise, sh.load(source))
    centred = x - x.mean(axis=0)
    with losing(10):
        sh.save(tmp_path / "a", centred, **CHUNKS)
    assert len(writes) > 94
    assert np.allclose(sh.load(tmp_path / "a").mean(axis=0), 0)
