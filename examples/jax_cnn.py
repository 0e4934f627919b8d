"""Bob has a small convolutional network, written in JAX, and alice has images. She alone learns their classes."""

import jax
import numpy as np
from jax import lax

import moose_py as pm

alice, bob, carole = (pm.host_placement(name) for name in ("alice", "bob", "carole"))
rep = pm.replicated_placement("rep", [alice, bob, carole])
fixed = pm.fixed(14, 23)

CLASSES = ("horizontal", "vertical")


def network(weights, images):
    x = lax.conv_general_dilated(images, weights["filters"], (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC"))
    x = lax.reduce_window(jax.nn.relu(x), -np.inf, lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "VALID")
    return jax.nn.softmax(x.mean((1, 2)) @ weights["dense"] + weights["bias"])


@pm.computation
def classify(images: pm.Argument(alice, fixed)):
    with bob:
        weights = {name: pm.load(name, dtype=fixed) for name in ("filters", "dense", "bias")}
    with rep:
        probabilities = pm.from_jax(network)(weights, images)
    with alice:
        return pm.output("probabilities", probabilities)


def weights():
    """One filter responds to a bright row between dark ones, and the other to a column."""
    row = np.outer([-1, 2, -1], [1, 1, 1]) / 3
    found = {"filters": np.stack([row, row.T], -1)[:, :, None], "dense": [[6, -6], [-6, 6]], "bias": [0.1, -0.1]}
    return {name: np.array(value, np.float32) for name, value in found.items()}


def data(count=6):
    """Noisy images of one line, and its direction."""
    rng, labels = np.random.default_rng(0), np.arange(count) % 2
    images = rng.normal(0, 0.1, (count, 8, 8)).astype(np.float32)
    for image, label in zip(images, labels, strict=True):
        (image.T if label else image)[rng.integers(8)] += 1
    return images[..., None], labels


def main():
    result = pm.LocalMooseRuntime([alice, bob, carole], {"bob": weights()}).run(classify, data()[0])
    print(*(f"{CLASSES[row.argmax()]} ({row.max():.1%})" for row in result.outputs["probabilities"]), sep="\n")
    print(f"in {result.stats.rounds} rounds and {result.stats.bytes_sent} bytes")
    return result


if __name__ == "__main__":
    main()
