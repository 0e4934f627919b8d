"""These errors are raised before anything runs. Those of a run are in `moose_runtime.errors`."""

from moose_runtime.errors import MooseError


class TraceError(MooseError):
    """A computation uses a shape, a dtype or a placement in a way that cannot run.

    Example:
        >>> pm.evaluate(pm.add, [1, 2], [1, 2, 3])
        Traceback (most recent call last):
            ...
        moose_py.errors.TraceError: The shapes (2,) and (3,) do not broadcast. ...
    """


class PrivacyError(MooseError):
    """A program's physical graphs cannot be proved to show each host only what its logical graph discloses.

    `Program.verify` raises it. Such a program was altered or was compiled wrongly, and must not run on private data.

    Example:
        >>> @pm.computation
        ... def echo(x: pm.Argument(pm.host_placement("alice"), pm.int64)):
        ...     return x
        >>> try:
        ...     proof = pm.compile(echo, {"x": 7}).verify()
        ... except pm.PrivacyError as error:
        ...     print("Do not run it:", error)
        ... else:
        ...     print("Proved.")
        Proved.
    """


class ModelError(MooseError):
    """A model is corrupt, or uses something that the importer does not support.

    Example:
        >>> pm.predictors.from_onnx(b"not a model")
        Traceback (most recent call last):
            ...
        moose_py.errors.ModelError: ...
    """
