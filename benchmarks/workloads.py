"""The workloads that are timed against SPU, on the inputs that its script uses, each for both NumPy and the DSL."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

import moose_py as pm

PARTIES = ("alice", "bob", "carole")
RINGS = {"FM64": pm.fixed(26, 18), "FM128": pm.fixed(48, 26)}

client = pm.host_placement("client")
shared = pm.replicated_placement("shared", [pm.host_placement(name) for name in PARTIES])


class Workload(NamedTuple):
    function: Callable[..., Any]  # of the array module, the secret inputs and the public ones
    secret: list[np.ndarray]
    public: tuple[np.ndarray, ...] = ()

    def expected(self) -> np.ndarray:
        return np.asarray(self.function(np, *self.secret, *self.public), float)

    def computation(self, dtype: pm.DType) -> pm.Computation:
        """The client shares the secret inputs, and gets the result."""

        def job(**secret: pm.Tensor) -> pm.Tensor:
            with shared:
                public = [each if each.dtype.kind == "i" else pm.constant(each, dtype) for each in self.public]
                return pm.identity(self.function(pm, *secret.values(), *public), placement=client)

        kind, owned = inspect.Parameter.POSITIONAL_OR_KEYWORD, pm.Argument(client, dtype)
        job.__signature__ = inspect.Signature(
            [inspect.Parameter(f"x{n}", kind, annotation=owned) for n in range(len(self.secret))]
        )
        return pm.computation(job)


def chain(xp, x, w):
    for _ in range(100):
        x = x @ w if x.ndim == 2 else x * w
    return x


def sigmoid(xp, x):
    return 1 / (1 + np.exp(-x)) if xp is np else pm.sigmoid(x)


def softmax(xp, x):
    return np.exp(x) / np.exp(x).sum(1, keepdims=True) if xp is np else pm.softmax(x, 1)


def relu(xp, x):
    return xp.maximum(x, 0)


def mlp(xp, x, w1, b1, w2, b2, w3, b3):
    return relu(xp, relu(xp, x @ w1 + b1) @ w2 + b2) @ w3 + b3


def trees(xp, x, pick, threshold, leaves):
    """100 full trees of depth 6, with the same steps as SPU's: a product picks the features, and leaves fold upward."""
    right = (x @ (pick if xp is np else pm.constant(pick, x.dtype))).reshape(-1, 100, 63) > threshold
    value = leaves
    for n in (32, 16, 8, 4, 2, 1):
        value = xp.where(right[..., n - 1 : 2 * n - 1], value[..., n:], value[..., :n])
    return xp.sum(value, (1, 2))


def workload(name: str) -> Workload:
    rng = np.random.default_rng(0)

    def u(*shape: int) -> np.ndarray:
        return rng.uniform(-1, 1, shape)

    def layers() -> list[np.ndarray]:
        sizes = ((784, 128), (128, 128), (128, 10))
        return [each for n, m in sizes for each in (rng.normal(0, (2 / n) ** 0.5, (n, m)), u(m))]

    def forest() -> tuple[np.ndarray, ...]:
        return np.eye(30, dtype=np.int32)[:, rng.integers(0, 30, 6300)], u(100, 63), u(100, 64)

    wide, positive = np.linspace(-10, 10, 10**5), np.geomspace(0.01, 1000, 10**5)
    size = int("".join(filter(str.isdigit, name)) or 0)
    makers = {
        "matmul": lambda: (lambda xp, a, b: a @ b, [u(size, size), u(size, size)]),
        "matmul_chain": lambda: (chain, [u(100, 100), np.linalg.qr(u(100, 100))[0]]),
        "mul_chain": lambda: (chain, [np.array([0.7]), np.array([1.003])]),
        "mul": lambda: (lambda xp, a, b: a * b, [u(10**6), u(10**6)]),
        "less": lambda: (lambda xp, a, b: a < b, [u(10**6), u(10**6)]),
        "relu": lambda: (relu, [u(10**6)]),
        "exp": lambda: (lambda xp, x: xp.exp(x), [wide]),
        "log": lambda: (lambda xp, x: xp.log(x), [positive]),
        "sigmoid": lambda: (sigmoid, [wide]),
        "tanh": lambda: (lambda xp, x: xp.tanh(x), [wide]),
        "reciprocal": lambda: (lambda xp, x: 1 / x, [positive]),
        "div": lambda: (lambda xp, a, b: a / b, [rng.permutation(positive), positive]),
        "sqrt": lambda: (lambda xp, x: xp.sqrt(x), [positive]),
        "rsqrt": lambda: (lambda xp, x: x**-0.5 if xp is np else pm.rsqrt(x), [positive]),
        "softmax": lambda: (softmax, [5 * u(1000, 100)]),
        "argmax": lambda: (lambda xp, x: xp.argmax(x, axis=1), [100 * u(1000, 100)]),
        "sort": lambda: (lambda xp, x: xp.sort(x), [100 * u(10**4)]),
        "logreg": lambda: (lambda xp, x, w, b: sigmoid(xp, x @ w + b), [u(1000, 100), u(100), u(1)]),
        "mlp": lambda: (mlp, [u(size, 784), *layers()]),
        "trees": lambda: (trees, [np.round(u(100, 30) * 256) / 256], forest()),
    }
    return Workload(*makers[name.rstrip("0123456789")]())


NAMES = [
    *("matmul1", "matmul100", "matmul1000", "matmul_chain", "mul_chain", "mul", "less", "relu", "exp", "log"),
    *("sigmoid", "tanh", "reciprocal", "div", "sqrt", "rsqrt", "softmax", "argmax", "sort", "logreg", "mlp1", "mlp128"),
    "trees",
]
