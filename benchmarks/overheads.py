"""Times one small operation, one run and one step of a tiny model, beside NumPy and JAX. Prints Markdown.

    python benchmarks/overheads.py [--engines numpy,sharded,sharded-local,jax] [--seconds 0.5]

The arrays are so small that the figures are overheads. Each is the median over several batches of calls, after a
batch that traces, plans and compiles. All but the first and the last case commit their arrays to all devices.
"""

import argparse
import functools
import statistics
import time

import numpy as np
from engines import ENGINES

BATCHES = 7
ELEMENTS = 1024
WIDTH, LAYERS, ROWS = 16, 4, 32


def small_operation(engine):
    """`x + y` on arrays that nobody has placed."""
    return (lambda x, y: (x + y, y)), (engine.xp.asarray(np.ones(ELEMENTS)), engine.xp.asarray(np.ones(ELEMENTS)))


def one_run(engine):
    return (lambda x: (engine.wait(x + 1),)), (engine.put(np.ones(ELEMENTS)),)


def long_loop(engine):
    """The same operation without waiting, so that the steps of a loop share their runs."""
    return (lambda x: (x + 1,)), (engine.put(np.ones(ELEMENTS)),)


def training_step(xp, x, *weights):
    """Gradient descent on a few layers of tanh, with the derivatives written out so that NumPy can run it."""
    layers = [x]
    for w in weights:
        layers.append(xp.tanh(layers[-1] @ w))
    error, new = layers[-1] - x, []
    for w, below, above in reversed(list(zip(weights, layers, layers[1:]))):
        error = error * (1 - above * above)
        new.append(w - 1e-3 * (below.T @ error))
        error = error @ w.T
    return x, *reversed(new)


def model(engine, replay, put):
    function, library = functools.partial(training_step, engine.xp), getattr(engine, "library", None)
    if library is not None and library.__name__ == "sharded":
        function = library.jit(function, replay=replay)
    elif library is not None and replay:
        function = library.jit(function)
    wait = getattr(library, "block_until_ready", tuple)
    rng = np.random.default_rng(0)
    arrays = [rng.normal(size=(ROWS, WIDTH)), *(rng.normal(size=(WIDTH, WIDTH)) / WIDTH for _ in range(LAYERS))]
    return (lambda *state: wait(function(*state))), tuple(map(put, arrays))


def recorded_step(engine):
    """The function's Python runs at each step; in JAX, without `jit`."""
    return model(engine, False, engine.put)


def replayed_step(engine):
    return model(engine, True, engine.put)


def replayed_step_on_driver(engine):
    return model(engine, True, engine.xp.asarray)


CASES = [small_operation, one_run, long_loop, recorded_step, replayed_step, replayed_step_on_driver]


def measure(engine, case, seconds):
    """The seconds for one call."""
    step, state = case(engine)

    def batch(calls):
        nonlocal state
        start = time.perf_counter()
        for _ in range(calls):
            state = step(*state)
        engine.wait(state[0])
        return (time.perf_counter() - start) / calls

    batch(3)
    calls = max(3, round(seconds / BATCHES / batch(30)))
    batch(calls)
    return statistics.median(batch(calls) for _ in range(BATCHES))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--engines", default="numpy,sharded,sharded-local,jax")
    parser.add_argument("--seconds", type=float, default=0.5, help="for each figure")
    args = parser.parse_args()
    results = {}
    for name in args.engines.split(","):
        engine = ENGINES[name]()
        results[name] = [measure(engine, case, args.seconds) for case in CASES]
        if name.startswith("sharded"):
            engine.library.shutdown()
    print(f"| µs | {' | '.join(results)} |\n|---|{'--:|' * len(results)}")
    for case, *times in zip(CASES, *results.values()):
        print(f"| `{case.__name__}` | {' | '.join(f'{1e6 * each:,.1f}' for each in times)} |")


if __name__ == "__main__":
    main()
