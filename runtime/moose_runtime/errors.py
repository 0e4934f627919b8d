"""The errors that a party can raise, split into what anyone may see and what only that party may."""

from __future__ import annotations

import math

_FEWEST_FRACTION_BITS = 16  # that a suggested dtype gives up to stay in the 64-bit ring


class MooseError(Exception):
    """The base of every error that moose-py raises on purpose.

    `message` may go to other parties and to logs. `private` may depend on data, and never leaves the process.
    """

    retryable = False

    def __init__(self, message: str, *, private: str = "", party: str | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.private = private
        self.party = party
        self.origin: int | None = None  # the position of the logical node at fault
        self.where = ""  # the user's source line

    def __str__(self) -> str:
        headline = f"{self.party}: {self.message}" if self.party else self.message
        return "\n".join(line for line in (headline, self.where and f"  {self.where}", self.private) if line)


class RangeError(MooseError):
    """A value does not fit its dtype."""


class DomainError(MooseError):
    """A function was applied where it is not defined."""


class InputError(MooseError):
    """An argument or an input file is not what the computation takes."""


class StorageError(MooseError):
    """A value could not be loaded or saved."""


class SecretTypeError(StorageError):
    """A stored secret has another dtype or shape than the program loads."""


class ProgramError(MooseError):
    """A graph, or a message about one, is malformed."""


class ConfigurationError(MooseError):
    """An address, a certificate or another setting is wrong."""


class RefusedError(MooseError):
    """A party does not allow what was asked of it."""


class ReleaseError(RefusedError):
    """A worker and its caller run different releases of moose-py."""


class SupersededError(MooseError):
    """A run was meant for a model's latest version, which may by now be another. Its caller then asks which."""


class UnreachableError(MooseError):
    """A party could not be reached, or went away during a run."""

    retryable = True


class StartingError(UnreachableError):
    """A worker listens, and will take runs once it has loaded its kernels."""


class BusyError(MooseError):
    """A party has as many runs as it takes, and as many waiting."""

    retryable = True


class CancelledError(MooseError):
    """The run was stopped from outside, or by its timeout."""

    retryable = True


def error_class(name: str) -> type[MooseError]:
    """The class that another party named; `MooseError` if this version does not know it."""
    known = [cls for base in MooseError.__subclasses__() for cls in (base, *base.__subclasses__())]
    return next((cls for cls in known if cls.__name__ == name), MooseError)


def out_of_range(magnitude: float, integ: int, frac: int) -> RangeError:
    """The error for a value of `magnitude` in fixed(integ, frac), with a dtype that would hold it."""
    message = f"A value lies outside fixed({integ}, {frac}), which ends at ±{2**integ}."
    if not math.isfinite(magnitude):
        return RangeError(message, private="It is NaN or infinite, which no fixed dtype holds.")
    fits = wider_dtypes(max(math.frexp(magnitude)[1], integ + 1), frac)
    advice = holds_it(*fits[0]) if fits else "No fixed dtype holds it, so scale it down first."
    return RangeError(message, private=f"The largest magnitude is {magnitude:.6g}. {advice}")


def wider_dtypes(integ: int, frac: int) -> list[tuple[int, int]]:
    """The dtypes with `integ` integer bits that come nearest to `frac` fraction bits, the cheaper first."""
    frac_in_64, frac_in_128 = min(frac, (62 - integ) // 2), min(frac, (126 - integ) // 2)
    dtypes = []
    if frac_in_64 >= min(frac, _FEWEST_FRACTION_BITS):
        dtypes.append((integ, frac_in_64))
    if frac_in_128 >= 0 and (integ, frac_in_128) not in dtypes:
        dtypes.append((integ, frac_in_128))
    return dtypes


def holds_it(integ: int, frac: int) -> str:
    return f"fixed({integ}, {frac}) holds it in the {64 if integ + 2 * frac <= 62 else 128}-bit ring."
