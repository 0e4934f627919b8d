"""Alice has the features and bob the labels. They train a model under sharing, and carole alone gets the weights."""

import numpy as np

import moose_py as pm
from moose_py.demo import MODEL, ROWS

alice, bob, carole = (pm.host_placement(name) for name in ("alice", "bob", "carole"))
rep = pm.replicated_placement("rep", [alice, bob, carole])
fixed = pm.fixed(14, 23)

EPOCHS, BATCH, LEARNING_RATE = 3, 48, 0.5


@pm.computation
def train(x: pm.Argument(alice, pm.float64), y: pm.Argument(bob, fixed)):
    with alice:  # work on one party's own data needs no shares
        x = pm.cast(pm.pad(pm.layer_norm(x, axis=0), [(0, 0), (0, 1)], constant_values=1), fixed)
    with rep:
        x, y, w = pm.identity(x), pm.identity(y), pm.zeros(x.shape[1:], fixed)
        for _ in range(EPOCHS):
            for start in range(0, len(x), BATCH):
                rows, labels = x[start : start + BATCH], y[start : start + BATCH]
                w -= (pm.sigmoid(rows @ w) - labels) @ rows * (LEARNING_RATE / len(rows))
    with carole:
        return pm.output("weights", w)


def data():
    """The demo's rows, labelled by the demo's model."""
    x = np.loadtxt(ROWS, delimiter=",", skiprows=1)
    return x, pm.predictors.from_onnx(MODEL).predict(x)["label"] == "malignant"


def main():
    x, y = data()
    result = pm.LocalMooseRuntime([alice, bob, carole]).run(train, x, y)
    w = result.outputs["weights"]
    accuracy = np.mean(((x - x.mean(0)) / np.sqrt(x.var(0) + 1e-5) @ w[:-1] + w[-1] > 0) == y)
    print(f"{accuracy:.1%} of the labels fitted, in {result.stats.rounds} rounds and {result.stats.bytes_sent} bytes")
    return result


if __name__ == "__main__":
    main()
