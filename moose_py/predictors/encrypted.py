"""Predictors whose rows arrive under an AES key that no party holds."""

from typing import Any

from moose_py import ops
from moose_py.dsl.computation import Argument, Computation
from moose_py.dsl.tensor import Tensor
from moose_py.dsl.vtypes import AesKeyType, AesTensorType
from moose_py.ir.dtypes import DType
from moose_py.ir.placements import Placement
from moose_py.predictors.base import DEFAULT_FIXED_DTYPE, Predictor


def AesWrapper(cls: type[Predictor]) -> type[Any]:
    """Return a subclass of a predictor's class that takes its rows encrypted.

    Calling an instance gives a computation of `aes_data` and `aes_key`. It decrypts alice's rows on shares, and reveals
    the scores to bob.

    Args:
        cls: A subclass of `Predictor`.

    Example:
        >>> predictor = pm.predictors.AesWrapper(pm.predictors.LinearRegressor)([2, -1])
        >>> list(predictor().arguments)
        ['aes_data', 'aes_key']
    """

    class AesPredictor(cls):  # type: ignore[valid-type,misc]
        @classmethod
        def handle_aes_input(cls, aes_key: Any, aes_data: Any, decryptor: Placement) -> Tensor:
            """Decrypt the rows on the placement `decryptor`."""
            return ops.decrypt(aes_key, aes_data, placement=decryptor)

        def aes_predictor_factory(self, fixedpoint_dtype: DType = DEFAULT_FIXED_DTYPE) -> Computation:
            """Return the computation that decrypts the rows, scores them, and reveals the scores to bob."""

            def predictor(aes_data: Any, aes_key: Any) -> Any:
                x = self.handle_aes_input(aes_key, aes_data, self.replicated)
                with self.replicated:
                    return self.handle_output(cls.__call__(self, x), self.bob)

            predictor.__annotations__ = {
                "aes_data": Argument(self.alice, vtype=AesTensorType(fixedpoint_dtype)),
                "aes_key": Argument(self.replicated, vtype=AesKeyType()),
            }
            return Computation(predictor)

        def __call__(self, fixedpoint_dtype: DType = DEFAULT_FIXED_DTYPE) -> Computation:
            return self.aes_predictor_factory(fixedpoint_dtype)

    return AesPredictor
