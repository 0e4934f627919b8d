"""Users' subclasses of `Predictor`, however they hold their attributes, and copies of them."""

from dataclasses import dataclass

import numpy as np
import pytest

import moose_py as pm
from moose_py.client.processes import PARTIES
from moose_py.deployment.plans import plan
from moose_py.predictors import Predictor

X = np.array([[3.0, 1], [0, 4]])


class Score(Predictor):
    input_shape, weights = (None, 2), (2.0, -1.0)

    def predictor_fn(self, x, fixedpoint_dtype):
        return x @ self.parameter("weights", self.weights)


def scores(predictor, x=X):
    return predictor.predict(x)["output_0"].round(4).tolist()


def dtypes_in(predictor):
    return {node.type.dtype for node in predictor.run(X).program.logical.nodes if node.type.dtype.is_fixedpoint}


def test_attributes_that_are_assigned_take_effect_even_after_a_run():
    predictor = Score()
    assert dtypes_in(predictor) == {Predictor.dtype} and not predictor.run(X).program.logical.parameters
    predictor.dtype, predictor.private = pm.fixed(14, 23), True
    assert dtypes_in(predictor) == {pm.fixed(14, 23)} and predictor.run(X).program.logical.parameters
    assert scores(predictor) == [5, -4]


def test_a_variant_has_its_own_attributes_and_programs():
    predictor = Score()
    assert scores(predictor) == [5, -4]
    other = predictor.variant(weights=(1.0, 1.0))
    other.calibrate(X)
    assert (scores(other), other.dtype.bits) == ([4, 4], 64)
    assert scores(predictor, X * 1e3) == [5e3, -4e3] and predictor.dtype == Predictor.dtype and predictor.sample is None
    with pytest.raises(pm.RangeError, match="outside the range"):
        other.predict(X * 1e3)


def test_a_second_sample_replaces_the_first():
    predictor = Score()
    predictor.calibrate(X)
    predictor.calibrate(X * 1e3)
    assert scores(predictor, X * 1e3) == [5e3, -4e3]


def test_a_frozen_dataclass_predicts_and_is_deployed():
    @dataclass(frozen=True)
    class Frozen(Score):
        weights: tuple

    predictor = Frozen((1.0, 2.0))
    assert scores(predictor) == [5, 8] and len(plan(predictor, PARTIES, True, None, [1]).weights) == 1


def test_a_deploy_is_never_called_private_while_a_property_keeps_the_weights_public():
    class Public(Score):
        @property
        def private(self):
            return False

    assert not plan(Public(), PARTIES, False, None, [1]).weights
    with pytest.raises(pm.ModelError, match=r"Public\.private is read-only"):
        plan(Public(), PARTIES, True, None, [1])
