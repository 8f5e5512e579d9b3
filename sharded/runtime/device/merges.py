"""Runs the stages that take the partial results of other devices: merges and scans."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from operator import itemgetter, methodcaller

import numpy as np

from sharded.kernels.dtypes import kind_of
from sharded.kernels.elementwise import CAST, Kernel, ufunc_kernel
from sharded.kernels.fused.copying import plain_copy
from sharded.kernels.fused.runner import Bound, FusedKernel
from sharded.kernels.magnitudes import BoundedTotal, scan_direction
from sharded.kernels.monoids import FAN_IN, Monoid, State, UfuncMonoid, merge_all
from sharded.kernels.program import Instruction, Program
from sharded.kernels.scanning import hold_within, scan_block
from sharded.runtime.device.context import Execution, Piece, prepare_preload, prepare_read, small_pieces
from sharded.runtime.device.evaluator import Evaluator
from sharded.runtime.device.outputs import Output, prepare_loose_state, prepare_put, prepare_state_put, put_loose
from sharded.runtime.device.script import CALL_BYTES, EXECUTION, NOTHING, Register, Script
from sharded.runtime.device.state import DeviceState
from sharded.sharding.box import Box, blocks, shape_of, size_of, whole
from sharded.stages.kinds import MergeStage, ScanStage
from sharded.stages.limits import BORROWED_FROM
from sharded.stages.loop import Read

_OUTPUT = NOTHING + 1
_TERMS = 4
"""How many partial sums are added in one pass, and so are held at once."""
Sources = Sequence[tuple[Read, np.dtype]]


def _state_boxes(sources: Sources, part: int, box: Box) -> list[tuple[Read, np.dtype, Box]]:
    return [(source, dtype, (range(part, part + 1), *box)) for source, dtype in sources]


def _sources_of(stage: MergeStage) -> Sources:
    return list(zip(stage.sources, stage.sink.part_dtypes))


def _prepare_state(
    state: DeviceState, sources: Sources, monoid: Monoid, part: int, box: Box, is_copy: bool = True
) -> Callable[[Execution], State]:
    """Reads a box of one part's state: as a copy, or else as arrays that must not be written to."""
    wanted = _state_boxes(sources, part, box)
    is_small = size_of(box) * monoid.state_itemsize < len(wanted) * BORROWED_FROM
    preload = prepare_preload(state, wanted) if len(wanted) > 1 and is_small else None  # in one call
    reads = [
        (
            prepare_read(state, source, dtype, own, plain_copy),
            (is_copy or dtype != wide) and state.store.pool.maker(shape_of(own), wide),
            dtype == wide,
        )
        for (source, dtype, own), wide in zip(wanted, monoid.state_dtypes)
    ]

    def read_state(execution: Execution) -> State:
        if preload:
            preload(execution)
        arrays = []
        for read, make, is_wide in reads:
            if not make:
                out = read(execution, None)
            else:
                out = make()
                if (data := read(execution, out if is_wide else None)) is not out:
                    out[...] = data
            arrays.append(out[0, ...])
        return tuple(arrays)

    return read_state


def _asking_ahead(stage: MergeStage, state: DeviceState, parts: range, box: Box) -> list[list[Piece]]:
    """What to ask for before each part is read, so that a window of requests is in flight."""
    (source, dtype), *others = _sources_of(stage)
    if others or state.peers.gives_views or len(parts) <= 2:
        return [[] for _ in parts]
    pieces = [small_pieces(state, source, dtype, (range(part, part + 1), *box)) for part in parts]
    window = max(1, state.limits.tuning.fetches // max(1, *map(len, pieces)))
    return [list(itertools.chain(*pieces[:window])), *pieces[window:], *([] for _ in parts)][: len(parts)]


def _after(pieces: list[Piece], read: Callable[[Execution], State], execution: Execution) -> State:
    execution.ask_ahead(pieces)
    return read(execution)


def _merged_boxes(stage: MergeStage, device: int) -> Iterator[tuple[range, Box]]:
    """For each of a device's blocks of the result: the parts that it merges, and its box in each."""
    target = stage.sink.target
    for box in blocks(target.layout.boxes[device], target.block) if device in target.layout.boxes else ():
        yield (stage.groups[box[0].start], box[1:]) if stage.sink.partial else (stage.groups[0], box)


def _merge(monoid: Monoid, parts: Sequence[Callable[[Execution], State]], execution: Execution) -> State:
    execution.tick()
    return merge_all(monoid, parts, execution)


def _is_short_sum(monoid: Monoid, parts: range) -> bool:
    is_sum = isinstance(monoid, UfuncMonoid) and monoid.ufunc is np.add and len(monoid.state_dtypes) == 1
    return is_sum and kind_of(monoid.dtype) in "fc" and 1 < len(parts) <= FAN_IN


@functools.cache
def _sum_program(dtypes: tuple[np.dtype, ...], wide: np.dtype, result: np.dtype) -> Program:
    instructions: list[Instruction] = []

    def apply(kernel: Kernel, dtype: np.dtype, *arguments: int) -> int:
        instructions.append(Instruction(kernel, arguments, dtype))
        return len(dtypes) + len(instructions) - 1

    terms = (number if dtype == wide else apply(CAST, wide, number) for number, dtype in enumerate(dtypes))
    total = functools.reduce(functools.partial(apply, ufunc_kernel(np.add), wide), terms)
    total = total if result == wide else apply(CAST, result, total)
    return Program(dtypes, tuple(instructions), (total,))


def _sum_script(stage: MergeStage, state: DeviceState, parts: range, box: Box) -> Script:
    """The same additions as `merge_all` makes, several in each pass over the data."""
    sink, ((source, dtype),), (wide,) = stage.sink, _sources_of(stage), stage.sink.monoid.state_dtypes
    script, shape = Script(_OUTPUT + 1), (1, *shape_of(box))
    terms: dict[Register, np.dtype] = {}
    script.add(Execution.tick, EXECUTION)
    for part, pieces in zip(parts, _asking_ahead(stage, state, parts, box)):
        if pieces:
            script.add(methodcaller("ask_ahead", pieces), EXECUTION)
        read = prepare_read(state, source, dtype, (range(part, part + 1), *box), plain_copy, script)
        terms[script.add(read, EXECUTION, NOTHING)] = dtype
        if len(terms) == _TERMS or part == parts[-1]:
            result = sink.outputs[0][1] if part == parts[-1] else wide
            program = _sum_program(tuple(terms.values()), wide, result)
            run = FusedKernel(program, False, compile_above=state.limits.compile_above).over(whole(shape), shape)
            terms = {script.add(functools.partial(_added, run, state.store.pool.maker(shape, result)), *terms): result}
    (total,) = terms
    if sink.partial:
        box = (sink.target.layout.boxes[state.device][0], *box)
    else:
        total = script.add(itemgetter((0, ...)), total)
    if stage.loose:
        script.add(functools.partial(put_loose, sink.target.slot), _OUTPUT, total)
    else:
        script.add(prepare_put(sink.target, box, plain_copy, is_own=True), _OUTPUT, total)
    return script.finish()


def _added(run: Bound, make: Callable[[], np.ndarray], *terms: np.ndarray) -> np.ndarray:
    run(terms, (out := make(),))
    return out


def _scripts(stage: MergeStage, state: DeviceState) -> Iterator[Script]:
    monoid, outputs = stage.sink.monoid, range(_OUTPUT, _OUTPUT + len(stage.outputs))
    if stage.batch:
        wanted = [
            wanted
            for each in stage.batch
            for group, box in _merged_boxes(each, state.device)
            for part in group
            for wanted in _state_boxes(_sources_of(each), part, box)
        ]
        script = Script(outputs.stop)
        script.add(prepare_preload(state, wanted), EXECUTION)
        script.nbytes += CALL_BYTES * len(wanted)
        yield script.finish()
    for group, box in _merged_boxes(stage, state.device):
        if _is_short_sum(monoid, group):
            yield _sum_script(stage, state, group, box)
            continue
        parts = [_prepare_state(state, _sources_of(stage), monoid, part, box, part == group[0]) for part in group]
        ahead = _asking_ahead(stage, state, group, box)
        parts = [functools.partial(_after, pieces, read) if pieces else read for pieces, read in zip(ahead, parts)]
        script = Script(outputs.stop)
        merged = script.add(functools.partial(_merge, monoid, parts), EXECUTION)
        put = prepare_loose_state(stage.sink, True) if stage.loose else prepare_state_put(stage.sink, state.device, box)
        script.add(put, merged, *outputs)
        script.nbytes += 2 * CALL_BYTES * len(parts) * len(stage.sources)
        yield script.finish()


def run_merge(stage: MergeStage, execution: Execution) -> None:
    outputs = [] if stage.loose else [Output(execution, target, dtype) for target, dtype in stage.outputs]
    targets: Sequence[object] = [execution] if stage.loose else outputs
    for script in execution.scripts(stage, _scripts):
        script.run(execution, None, None, *targets)
    for output in outputs:
        output.publish()


class _Carry:
    """Where some fibers of a scan enter and leave this device's part of the axis."""

    def __init__(self, stage: ScanStage, execution: Execution, fibers: Box) -> None:
        self.last: np.ndarray | None = None
        """The result just before the next block."""
        self._end: tuple[np.ndarray, np.ndarray] | None = None
        if (carries := stage.carries) is None:
            return
        part = carries.layout.boxes[execution.device][0].start

        def relayed() -> np.ndarray:
            assert stage.relay is not None
            return execution.read(stage.relay, stage.dtype, (range(part - 1, part), *fibers))[0, ...]

        if not stage.totals:
            self.last = relayed() if part else None
            return
        monoid = stage.monoid

        def state(sources: Sequence[Read], each: int) -> State:
            return _prepare_state(execution.state, list(zip(sources, monoid.state_dtypes)), monoid, each, fibers)(
                execution
            )

        earlier = (state(stage.running or stage.totals, each) for each in range(part)[-1 if stage.running else 0 :])
        before = functools.reduce(monoid.merge, earlier) if part else None
        if before:
            self.last = np.array(monoid.finish(before))
        if before and isinstance(monoid, BoundedTotal) and (is_unsure := monoid.may_leave_range(before)).any():
            self.last = np.where(is_unsure, relayed(), monoid.finish(before))
        if part + 1 < carries.layout.shape[0] and not monoid.exact:
            own = state(stage.totals, part)
            through = monoid.merge(before, own) if before else own
            direction = scan_direction(monoid, own, through)
            self._end = (monoid.finish(through), direction) if direction.any() else None

    def leave(self, rows: np.ndarray) -> None:
        """Takes a block's results, and holds a monotonic scan within the total that the next device starts from."""
        if self._end is not None:
            hold_within(rows, *self._end)
        self.last = np.array(rows[-1, ...])


def run_scan(stage: ScanStage, execution: Execution) -> None:
    op, axis = stage.op, stage.op.axis
    evaluator = Evaluator(stage.loop, execution)
    output = Output(execution, stage.target, stage.dtype)
    relay = stage.relay and Output(execution, stage.relay, stage.dtype)
    for box in evaluator.blocks():
        assert evaluator.shard is not None
        fibers = box[:axis] + box[axis + 1 :]
        if box[axis].start == evaluator.shard[axis].start:
            carry = _Carry(stage, execution, fibers)
        out = execution.empty(shape_of(box), stage.dtype)
        scan_block(op.ufunc, evaluator.operands(box)[0], axis, carry.last, out)
        carry.leave(np.moveaxis(out, axis, 0))
        output.put(box, out)
        if relay and box[axis].stop == evaluator.shard[axis].stop:
            relay.put((relay.target.layout.boxes[execution.device][0], *fibers), np.asarray(carry.last)[None])
    output.publish()
    if relay:
        relay.publish()
