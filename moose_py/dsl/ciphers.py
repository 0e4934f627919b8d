"""This module defines AES keys and ciphertexts: how they enter a computation, and how their owners make them.

A ciphertext has 224 booleans for each value, along its first axis and most significant first: a 96-bit nonce,
then the value's 128-bit two's complement under the keystream block with counter 2. That is AES-GCM without its tag.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

from moose_py.dsl.tensor import Tensor
from moose_py.dsl.tracer import current_tracer
from moose_py.dsl.vtypes import AesKeyType, AesTensorType
from moose_py.errors import TraceError
from moose_py.ir.dtypes import DType
from moose_py.ir.placements import HostPlacement, Placement, get_current_placement
from moose_runtime import kernels
from moose_runtime.errors import InputError
from moose_runtime.storage import describe, to_layout
from moose_runtime.values import UINT128, Array, Layout, Shape

KEY_BITS, NONCE_BITS, CIPHERTEXT_BITS = 128, 96, 224


@dataclass(frozen=True)
class AesKey:
    """An AES-128 key while tracing, as a tensor of 128 booleans."""

    bits: Tensor
    vtype = AesKeyType()


@dataclass(frozen=True)
class AesTensor:
    """A tensor of ciphertexts while tracing, as booleans with one more axis in front."""

    bits: Tensor
    vtype: AesTensorType

    def __post_init__(self) -> None:
        if self.bits.shape[:1] != (CIPHERTEXT_BITS,):
            raise TraceError(
                f"A ciphertext has a first axis of {CIPHERTEXT_BITS} bits, and this has shape {self.bits.shape}."
            )

    @property
    def shape(self) -> Shape:
        return self.bits.shape[1:]


def _share_name(name: str, hosts: tuple[str, ...], party: int, share: int) -> str:
    """Return the argument name or storage key under which a party holds one share of the key `name`."""
    return f"{name}/{hosts[party]}/share{share % 3}"


def input_key(name: str, emit_input: Callable[[str, Shape], Tensor]) -> AesKey:
    """Bring a key into the computation, where `emit_input(name, shape)` adds an argument or a load.

    On a secret placement each party brings in its first share, and their XOR is never opened.
    """
    placement = get_current_placement()
    if not placement.is_secret:
        return AesKey(emit_input(name, (KEY_BITS,)))
    # A share is named after the host that will play the role, since that is the name which its owner knows.
    hosts, shares = placement.renamed(current_tracer().roles).hosts, []
    for party, host in enumerate(placement.hosts):
        with HostPlacement(host):
            shares.append(emit_input(_share_name(name, hosts, party, party), (KEY_BITS,)))
    return AesKey(shares[0] ^ shares[1] ^ shares[2])


def _key_bits(key: Any, what: str = "The key") -> Array:
    """Return a key as 128 booleans, from those or from 16 bytes."""
    key = np.frombuffer(key, np.uint8) if isinstance(key, bytes) else key
    if describe(key, what) == Layout("uint8", (16,)):
        return np.unpackbits(key).astype(bool)
    return to_layout(key, Layout("bool", (KEY_BITS,)), what)


def key_arguments(name: str, value: Any, placement: Placement) -> dict[str, Array]:
    """Return the graph's arguments for a key. Second copies of the shares may be left out, or else must agree."""
    if not placement.is_secret:
        return {name: _key_bits(value, f"Argument `{name}`")}
    arguments = {}
    for party in range(3):
        first, second = (_share_name(name, placement.hosts, holder, party) for holder in (party, party - 1))
        if not isinstance(value, Mapping) or first not in value:
            raise InputError(
                f"Argument `{first}` is missing. `pm.split_key(key, placement, {name!r})` makes the shares."
            )
        arguments[first] = _key_bits(value[first], f"Argument `{first}`")
        if second in value and not np.array_equal(_key_bits(value[second], f"Argument `{second}`"), arguments[first]):
            raise InputError(f"The arguments `{first}` and `{second}` must be the same share.")
    return arguments


def split_key(key: Any, placement: Placement, name: str = "key") -> dict[str, Array]:
    """Split an AES key into fresh shares, so that three parties can decrypt under it while none of them knows it.

    Args:
        key: 16 bytes, or 128 booleans.
        placement: The replicated placement that will decrypt.
        name: The name of the computation's argument, or the key's name in storage.

    Returns:
        The shares under their names as arguments and as storage keys. Give each party only the two that bear its name.

    Example:
        >>> alice, bob, carole = map(pm.host_placement, ["alice", "bob", "carole"])
        >>> rep = pm.replicated_placement("rep", [alice, bob, carole])
        >>> list(pm.split_key(b"sixteen byte key", rep))[:3]
        ['key/alice/share0', 'key/alice/share1', 'key/bob/share1']
    """
    if not isinstance(placement, Placement) or not placement.is_secret:
        raise InputError(f"A key is split for a replicated placement, not for {placement!r}.")
    shares = [_key_bits(os.urandom(16)) for _ in range(2)]
    shares.append(_key_bits(key) ^ shares[0] ^ shares[1])
    return {_share_name(name, placement.hosts, i, j): shares[j % 3] for i in range(3) for j in (i, i + 1)}


def _keystream(key: Any, nonces: Array) -> Array:
    """Return the 16 bytes that hide the value under each nonce."""
    blocks = np.hstack([nonces, np.broadcast_to(np.array([0, 0, 0, 2], np.uint8), (len(nonces), 4))])
    # Encrypting counter blocks one by one, as ECB does, gives the keystream of CTR and GCM.
    cipher = Cipher(algorithms.AES128(np.packbits(_key_bits(key)).tobytes()), modes.ECB())
    return np.frombuffer(cipher.encryptor().update(blocks.tobytes()), np.uint8).reshape(-1, 16)


def encrypt(key: Any, values: Any, dtype: DType) -> Array:
    """Encrypt numbers as an argument of `AesTensorType`, for a computation to `decrypt`.

    This is AES-128-GCM without its tag, with a random nonce for each value.

    Args:
        key: 16 bytes, or 128 booleans.
        values: An array of numbers.
        dtype: The fixed dtype to encode them in.

    Returns:
        Booleans, with 224 for each value along a new first axis.

    Raises:
        RangeError: A value does not fit `dtype`.

    Example:
        >>> pm.encrypt(b"sixteen byte key", [1.5, -2.0], pm.fixed(14, 23)).shape
        (224, 2)
    """
    dtype, shape = AesTensorType(dtype).dtype, describe(values, "The values").shape
    floats = to_layout(values, Layout("float64", shape), "The values").reshape(-1)
    steps = kernels.load()["fixed.encode"].run(floats, integ=dtype.integ, frac=dtype.frac, dtype="uint128")
    nonces = np.frombuffer(os.urandom(12 * len(floats)), np.uint8).reshape(-1, 12)
    # The steps are little-endian, and a ciphertext has the most significant byte first.
    hidden = np.ascontiguousarray(steps).view(np.uint8).reshape(-1, 16)[:, ::-1] ^ _keystream(key, nonces)
    return np.unpackbits(np.hstack([nonces, hidden]), axis=1).T.astype(bool).reshape(CIPHERTEXT_BITS, *shape)


def decrypt(key: Any, ciphertext: Array, dtype: DType) -> Array:
    """Decrypt an array in the clear. This is the reference for the op of the same name."""
    octets = np.packbits(ciphertext.reshape(CIPHERTEXT_BITS, -1).T, axis=1)
    steps = np.ascontiguousarray((octets[:, 12:] ^ _keystream(key, octets[:, :12]))[:, ::-1]).view(UINT128)
    return np.asarray(kernels.load()["fixed.decode"].run(steps, frac=dtype.frac)).reshape(ciphertext.shape[1:])
