"""One small network, trained three ways on eight simulated devices. All three reach the same loss.

python examples/parallel_training.py
"""

import numpy as np

import sharded as sh
from sharded import P

STEPS, RATE = 40, 0.3


def problem():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(256, 16))
    y = np.sin(x @ rng.normal(size=(16, 4)) / 4)
    weights = {"hidden": rng.normal(size=(16, 32)) / 4, "output": rng.normal(size=(32, 4)) / 8}
    return weights, x, y


def predict(weights, x):
    return sh.tanh(x @ weights["hidden"]) @ weights["output"]


def squared_error(prediction, y):
    return ((prediction - y) ** 2).mean()


def data_parallel(weights, x, y):
    """Each device has all the weights and some of the rows."""
    return sh.pmean(squared_error(predict(weights, x), y), "devices")


def tensor_parallel(weights, x, y):
    """Each device has all the rows and some of the hidden units."""
    return squared_error(sh.psum(predict(weights, x), "devices"), y)


def fully_sharded(weights, x, y):
    """Each device has some of both, and gathers the weights only to use them."""
    return data_parallel(sh.all_gather(weights, "devices", tiled=True), x, y)


# How the weights, the inputs and the targets are split.
SPECS = {
    data_parallel: (P(), P("devices"), P("devices")),
    tensor_parallel: ({"hidden": P(None, "devices"), "output": P("devices", None)}, P(), P()),
    fully_sharded: (P("devices"), P("devices"), P("devices")),
}


def train(local_loss):
    """Returns the first and the last loss, and the plan of one step."""
    weights, x, y = sh.device_put(problem(), SPECS[local_loss])
    step = sh.value_and_grad(sh.shard_map(local_loss, in_specs=SPECS[local_loss], out_specs=P()))
    plan, losses = sh.explain(step(weights, x, y)), []
    for _ in range(STEPS):
        loss, gradients = step(weights, x, y)
        weights = {name: w - RATE * gradients[name] for name, w in weights.items()}
        sh.compute(loss, weights)
        losses.append(float(loss))
    return losses[0], losses[-1], plan


def main():
    with sh.init(devices=8, backend="local"), sh.set_mesh(sh.make_mesh((8,), ("devices",))):
        for local_loss in SPECS:
            first, last, plan = train(local_loss)
            kinds = ", ".join(sorted({each.kind for each in plan.collectives}))
            print(f"{local_loss.__name__}: loss {first:.6f} -> {last:.6f}; a step moves {plan.bytes_moved} B ({kinds})")


if __name__ == "__main__":
    main()
