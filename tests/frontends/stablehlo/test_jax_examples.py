import re

import numpy as np
import pytest

from examples import jax_cnn, jax_training
from scripts.generate_protos import REPOSITORY
from tests.frontends.stablehlo.oracle import in_jax


def test_inference():
    (images, labels), result = jax_cnn.data(), jax_cnn.main()
    found = result.outputs["probabilities"]
    np.testing.assert_allclose(found, in_jax(jax_cnn.network, jax_cnn.weights(), images), atol=1e-5)
    assert found.argmax(1).tolist() == labels.tolist()
    assert [(each.host, each.type.shape) for each in result.program.disclosures] == [("alice", found.shape)]


def test_training_on_workers(remote):
    tables = jax_training.data()
    result = remote.run(jax_training.train, *tables[0], *tables[1])
    for name, expected in in_jax(jax_training.trained, *tables).items():
        np.testing.assert_allclose(result.outputs[name], expected, atol=1e-5)
        assert np.abs(expected - jax_training.initial_weights()[name]).max() > 0.1
    assert {each.host for each in result.program.disclosures} == {"carole"}


def test_the_example_in_the_manual(capsys):
    page = (REPOSITORY / "docs" / "stablehlo.md").read_text()
    exec(re.findall(r"```python\n(.*?)```", page, re.DOTALL)[0], {})
    assert [float(each) for each in re.findall(r"0\.\d+", capsys.readouterr().out)] == pytest.approx([0.25] * 2, 1e-4)
