"""A small model, with a fault planted on request. The line at fault ends with the fault's name."""

import numpy as np

import moose_py as pm
from tests.placements import alice, bob, carole, rep

FIXED = pm.fixed(14, 23)

_rng = np.random.default_rng(6)
ROWS, WEIGHTS = _rng.normal(size=(6, 4)), _rng.normal(size=(3, 4, 4))


def planted(fault=None, dtype=FIXED):
    @pm.computation
    def model(x: pm.Argument(alice, dtype)):
        first, middle, last = (pm.constant(each, dtype, placement=rep) for each in WEIGHTS)
        with rep:
            h = x @ first
            if fault == "overflow":
                h = (h * 100) @ (middle * 100)  # overflow
                h = h / 1e4
            if fault == "precision":
                h = h * 1e-6  # precision
                h = (h + h) * 5e5
            if fault == "domain":
                h = pm.log(h)  # domain
            if fault == "cancellation":
                h = h / 100 + 100
                mean, squares = pm.mean(h, 0), pm.mean(h * h, 0)
                h = squares - mean * mean  # cancellation
                h = h * 1e3
        if fault == "reveal":
            with carole:
                h = h * 2  # reveal
        with rep:
            y = h @ last
        with bob:
            return pm.cast(y, pm.float64)

    return model


def expected(fault=None):
    first, middle, last = WEIGHTS
    h = ROWS @ first
    return {"overflow": h @ middle, "cancellation": h.var(0) / 10, "reveal": 2 * h}.get(fault, h) @ last


def is_line_of(fault, location):
    return location.file == __file__ and location.text.endswith(f"# {fault}")
