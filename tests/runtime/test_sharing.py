"""Idle devices take blocks from slow ones. A gate holds a device in a block until the others have taken its rest."""

import collections
import contextlib
import gc
import itertools
import threading
import weakref
from dataclasses import dataclass

import numpy as np
import pytest
import xarray as xr

import sharded as sh
from sharded.array import node_of
from sharded.kernels.monoids import Monoid
from sharded.kernels.tallies import TakenTally, Tally
from sharded.runtime import scheduler, session
from sharded.runtime.backends.local import LocalBackend
from sharded.runtime.device.context import Execution
from sharded.runtime.device.sharing import ledger, stage, stand_in
from sharded.runtime.device.sharing.stand_in import StandIn
from sharded.stages.tuning import TUNING
from tests.harness import tune
from tests.runtime.mortal_backend import MortalBackend, OnNodesOfTwo

pytestmark = pytest.mark.usefixtures("stopped")

PRICES = TUNING.prices._replace(blocks=0, pieces=0, messages=0, misses=0, seeks=0)
"""Tiny blocks are then planned as large ones are."""
SHAPE = 630, 24
RANDOM = np.random.default_rng(0)
DATA = RANDOM.normal(size=SHAPE) * 10.0 ** RANDOM.integers(-4, 4, SHAPE)
CODES = RANDOM.integers(0, 3, SHAPE[0])


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sharing")
    np.save(folder / "x.npy", DATA)
    with sh.init(devices=1, backend="local"):
        sh.save(folder / "x.zarr", sh.asarray(DATA), chunks=(10, 24))
    return folder


@contextlib.contextmanager
def devices(held=(), *, after=1, count=3, backend=None, tuning=None, **options):
    """With no device `held`, nothing is taken. Those are held in their block of number `after`, in each stage."""
    tick = Execution.tick

    def gated(execution):
        tick(execution)
        own = execution.state._ledger
        if execution.device in held and not isinstance(execution.state, StandIn) and own and own._claims > after:
            execution.state._wait(execution.order.run, own._closed.is_set)

    def is_behind(own):
        return any(own.shard == own.loop.layout.boxes.get(each) for each in held) and own._claims > after

    with pytest.MonkeyPatch.context() as patch:
        tune(patch, prices=PRICES, lag_s=0, **tuning or {})
        patch.setattr(Execution, "tick", gated)
        patch.setattr(ledger.Ledger, "is_behind", is_behind)
        if backend:
            patch.setattr(scheduler, "_start_backend", lambda given: backend(scheduler._WorkerFactory(given), count))
        session.start({"devices": count, "backend": "local", "split_above": 0, "block_bytes": 960, **options})
        yield
        sh.shutdown()


def same_when_taken(job, held=(1,), **options):
    """Returns the totals of the run in which blocks were taken."""
    results, totals = [], []
    for own in (), held:
        with devices(own, **options):
            results.append([np.asarray(each) for each in job()])
            totals.append(sh.stats())
    assert [each.tobytes() for each in results[0]] == [each.tobytes() for each in results[1]]
    assert totals[0].blocks_taken == totals[0].bytes_moved_by_taking == 0
    assert totals[1].blocks_taken > 0
    assert (totals[0].bytes_moved, totals[0].bytes_read) == (totals[1].bytes_moved, totals[1].bytes_read)
    assert totals[1].bytes_held == totals[0].bytes_held
    return totals[1]


def saved(path, x, **options):
    sh.save(path, x, **options)
    return [sh.load(path)]


def grouped(x, statistic):
    labelled = xr.DataArray(x, dims=("t", "y"), coords={"g": ("t", CODES)})
    return getattr(labelled.groupby("g"), statistic)().data


def ready(x):
    return sh.asarray(x).block_until_ready()


JOBS = {
    "sums": lambda x: [x.sum(), x.astype("f4").sum(0), x.sum(1)],
    "together": lambda x: sh.compute(x.sum(), x.std(0), x.var(1), x.argmax(), x.min(0), x * 2),
    "products": lambda x: [x.T @ x, x @ np.arange(24.0), ready(DATA[:, 0]) @ x, (1 + x / 1e5).prod(0)],
    "nans": lambda x: [sh.nanstd(sh.where(x > 1, np.nan, x), 0), sh.logaddexp.reduce(x, 0)],
    "held": lambda x: [(x * ready(DATA[:, :1])).sum(0), (x * ready(DATA[::-1])[::-1]).std()],
    "gather": lambda x: [(x - ready(DATA[:6])[ready(CODES * 2)]).sum(0)],
    "seams": lambda x: [(x[7:] * ready(DATA)[:-7]).sum(0), sh.concatenate([x[:333], -x[333:]]).sum()],
    "groups": lambda x: [grouped(x, each) for each in ("std", "first")],
    "bins": lambda x: [sh.bincount(ready(CODES), x[:, 0]), sh.histogram(x, 5, (-1, 1), weights=x)[0]],
    "loop": lambda x: [sh.fori_loop(0, 2, lambda _, w: w + 1e-9 * (x @ w) @ x, sh.ones(24))],
}


@pytest.mark.parametrize("name", JOBS)
def test_a_taken_block_gives_the_same_bits(files, name):
    same_when_taken(lambda: JOBS[name](sh.load(files / "x.npy")), after=3)


@pytest.mark.parametrize(
    "options",
    [
        {"compile_above": 0},
        {"reproducible": True, "rows": 120},
        {"block_bytes": 128, "rows": 90},
        {"tuning": {"file_threads": 2}},
        {"count": 5, "held": (1, 2), "backend": OnNodesOfTwo},
    ],
    ids=["compiled", "reproducible", "cut rows", "window", "a slow node"],
)
def test_a_z_score_from_file_to_file(files, tmp_path, options):
    options = dict(options)
    rows = options.pop("rows", 330)

    def job():
        x = sh.load(files / ("x.zarr" if "tuning" in options else "x.npy"))[:rows]
        return saved(tmp_path / "z.npy", (x - x.mean(0)) / x.std(0) * ready(DATA[:rows, :1])[::-1])

    same_when_taken(job, **options)


def test_groups_are_taken_in_segments(files):
    totals = same_when_taken(lambda: [grouped(sh.load(files / "x.npy"), "sum")], after=0)
    assert totals.blocks_taken >= 20


CALLS = []


def noted(block):
    CALLS.append((block[0, 0], threading.current_thread().name[-1]))
    return block


def test_each_block_is_computed_and_written_once(files, tmp_path):
    CALLS.clear()
    with devices([1], after=0, block_bytes=1920):
        sh.save(tmp_path / "y.zarr", sh.map_blocks(noted, sh.load(files / "x.zarr"), dtype=float), chunks=(10, 24))
        assert sh.stats().blocks_taken == 20
        assert sh.stats().bytes_moved_by_taking == 0
        np.testing.assert_array_equal(sh.load(tmp_path / "y.zarr"), DATA)
    assert sorted(first for first, _ in CALLS) == sorted(DATA[::10, 0])
    assert [device for _, device in CALLS].count("1") == 1


def test_memory_stays_inside_the_limit(files):
    def job():
        return sh.compute((x := sh.load(files / "x.npy")) * 2, x.std(0))

    assert same_when_taken(job, memory_limit=64 << 10).peak_bytes_per_device <= 64 << 10


def test_a_taker_lets_go_of_the_owners_blocks(files, monkeypatch):
    """Without the garbage collector, for which the limit does not wait."""
    copies, fetch = [], stand_in.fetch

    def noting(*given):
        copies.append(weakref.ref(data := fetch(*given)))
        return data

    monkeypatch.setattr(stand_in, "fetch", noting)
    with devices([1]), contextlib.ExitStack() as stack:
        stack.callback(gc.enable)
        gc.disable()
        JOBS["gather"](sh.load(files / "x.npy"))[0].block_until_ready()
        assert copies
        assert all(copy() is None for copy in copies)


def test_little_is_read_ahead_for_blocks_that_are_taken(files, monkeypatch):
    """Only what the slow device had in its window: four pieces for its one thread."""
    fetched = []
    with devices([1], after=0, block_bytes=1920, tuning={"file_threads": 1}):
        x = sh.load(files / "x.zarr")
        fetch = (kind := type(node_of(x).op.stored)).fetch_piece
        monkeypatch.setattr(kind, "fetch_piece", lambda *given: fetched.append(None) or fetch(*given))
        assert float(x.max()) == DATA.max()
        assert sh.stats().blocks_taken == 20
    assert 63 <= len(fetched) <= 63 + 4


def test_a_remembered_stage_is_whole_again(files):
    with devices(held := [], after=2):
        x, sums = sh.load(files / "x.npy"), set()
        for held[:] in [0], [], [2], []:
            sums.add(np.asarray(x.std(0)).tobytes())
        assert len(sums) == 1


@pytest.mark.parametrize("held", [(), (37,)])
def test_a_slow_device_is_found_in_few_calls(files, held):
    calls = collections.Counter()

    class Counting(LocalBackend):
        def request(self, device, sent):
            calls[sent.method] += 1
            return super().request(device, sent)

    with devices(held, after=0, count=63, backend=Counting, block_bytes=192):
        assert float(sh.load(files / "x.npy").max()) == DATA.max()
        assert sh.stats().blocks_taken == 9 * len(held)
    assert calls["find_blocks"] <= 63 * 12
    assert calls["take_blocks"] <= (63 + 9) * len(held)


def test_another_kind_of_processor_takes_nothing(files, monkeypatch):
    give = ledger.Ledger.give

    def refusing(own, bid):
        portion = give(own, bid)
        own._closed.set()
        own._notify()
        return portion

    monkeypatch.setattr(stage, "arithmetic_of", lambda _: "other")
    monkeypatch.setattr(ledger.Ledger, "give", refusing)
    with devices([1]):
        np.testing.assert_allclose(sh.load(files / "x.npy").sum(), DATA.sum())
        assert sh.stats().blocks_taken == 0


def test_a_message_may_come_twice(files):
    class Repeating(LocalBackend):
        def request(self, device, sent):
            super().request(device, sent)
            return super().request(device, sent)

    same_when_taken(lambda: [sh.load(files / "x.npy").std(0)], backend=Repeating)


def test_a_bid_may_come_again_after_the_next(files):
    """As one does that waited for a thread while its connection was cut."""
    earlier, late = {}, []

    class Delaying(LocalBackend):
        def request(self, device, sent):
            answer = super().request(device, sent)
            if sent.method == "take_blocks":
                position, bid = sent.args
                if first := earlier.get(key := (device, position, bid.taker)):
                    late.append(super().request(device, first))
                earlier.setdefault(key, sent)
            return answer

    same_when_taken(lambda: [sh.load(files / "x.npy").std(0)], backend=Delaying)
    assert late


def test_an_error_in_a_taken_block_is_the_users(files):
    def failing(block):
        if DATA[300, 0] in block:
            raise KeyError("no such row")
        return block

    with devices([1]):
        x = sh.load(files / "x.npy")
        with pytest.raises(KeyError, match="no such row") as raised:
            sh.map_blocks(failing, x, dtype=float).sum(1).block_until_ready()
        assert __file__ in "".join(raised.value.__notes__)
        del raised
        assert float(x.max()) == DATA.max()
        assert not any(len(name) > 2 for each in session.current().dispatcher.backend._workers for name in each.shards)


@pytest.mark.parametrize("method", ["take_blocks", "handovers", "read_packed"])
def test_ctrl_c_ends_the_waits_of_owners_and_takers(files, method):
    """A device is held in this call until the run is given up. The same array is then computed after all."""
    reached = threading.Event()

    class Interrupted(LocalBackend):
        has_raised = False

        def request(self, device, sent):
            if sent.method == method and not self.has_raised:
                reached.set()
                worker = self._workers[device]
                worker._wait(worker._running, lambda: False)
            return super().request(device, sent)

        def wait(self, tickets, timeout):
            while not self.has_raised and not super().wait(tickets, 0.001):
                if reached.is_set():
                    self.has_raised = True
                    raise KeyboardInterrupt
            return super().wait(tickets, timeout)

    with devices([1], backend=Interrupted, block_bytes=3840):
        total = sh.load(files / "x.npy").sum(0)
        with pytest.raises(KeyboardInterrupt):
            total.block_until_ready()
        np.testing.assert_allclose(total, DATA.sum(0))
        assert sh.stats().bytes_held == total.nbytes


@pytest.mark.parametrize("method", ["take_blocks", "handovers", "wait_until_collected"])
def test_an_owner_or_a_taker_may_be_lost(files, method):
    class Failing(MortalBackend):
        has_failed = False

        def request(self, device, sent):
            if sent.method == method and not self.has_failed:
                self.has_failed = True
                self.lose(device)
            return super().request(device, sent)

    results = []
    for held in (), (1,):
        with devices(held, backend=Failing, block_bytes=1920):
            results.append(np.asarray(sh.load(files / "x.npy").std(0)).tobytes())
            assert sh.stats().recoveries == len(held)
    assert results[0] == results[1]


OTHERS = threading.Semaphore(0)


def gated(block):
    """The first block waits for all the other rows."""
    if DATA[0, 0] in block:
        assert all(OTHERS.acquire(timeout=60) for _ in DATA[len(block) :])
    else:
        OTHERS.release(len(block))
    return block


def test_a_device_that_is_stuck_falls_behind_by_the_clock(files, monkeypatch):
    """With nothing patched but the patience."""
    tune(monkeypatch, lag_s=0.01)
    with sh.init(devices=3, backend="local", split_above=0, block_bytes=1920):
        assert float(sh.map_blocks(gated, sh.load(files / "x.zarr"), dtype=float).max()) == DATA.max()
        assert sh.stats().blocks_taken >= 20


def test_a_slow_device_leaves_its_last_blocks_to_a_quick_one(files, monkeypatch):
    """It is let go after the first portion, and its block has then taken far longer than the taker says it needs."""
    give, claims = ledger.Ledger.give, []

    def releasing(own, bid):
        portion = give(own, bid._replace(pace=1e-9, least=1))
        own._closed.set()
        own._notify()
        claims.append(own._claims)
        return portion

    monkeypatch.setattr(ledger.Ledger, "give", releasing)
    with devices([1], after=0, count=2):
        assert float(sh.load(files / "x.npy").max()) == DATA.max()
    assert len(claims) > 5
    assert set(claims) == {1}


@pytest.mark.parametrize("pace", [0, 1e9], ids=["unknown", "slower"])
def test_a_taker_that_may_be_slower_gets_one_block_at_a_time(files, monkeypatch, pace):
    give, portions = ledger.Ledger.give, []

    def noting(own, bid):
        portions.append(give(own, bid._replace(pace=pace)))
        return portions[-1]

    monkeypatch.setattr(ledger.Ledger, "give", noting)
    with devices([1], after=0, count=2, block_bytes=3840):
        assert float(sh.load(files / "x.npy").max()) == DATA.max()
    assert {len(each.blocks) for each in portions if each} == {1}


@dataclass
class Brackets(Monoid):
    """Shows how states were grouped."""

    exact = False
    state_dtypes = lift = finish = None

    def merge(self, a, b):
        return (np.array(f"({a[0]} {b[0]})", object),)


def test_handed_over_subtrees_make_the_owners_tree():
    random = np.random.default_rng(1)
    for count in 2, 16, 17, 256, 300, 600, 4200:
        states = [(np.array(str(number), object),) for number in range(count)]
        alone = Tally(Brackets())
        for state in states:
            alone.add(state)
        expected = alone.result()
        for _ in range(5):
            owner, cuts = Tally(Brackets()), sorted({0, count, *random.integers(0, count, 4).tolist()})
            for start, stop in itertools.pairwise(cuts):
                taken = TakenTally(Brackets(), start, owner.add)
                for state in states[start:stop]:
                    taken.add(state)
                taken.hand_over_rest()
            assert owner.result() == expected
