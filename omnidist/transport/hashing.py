"""Hashes the names and numbers that ranks must agree on."""

import hashlib


def stable_hash(*terms: object) -> int:
    """Return a 64-bit hash of `terms` that, unlike `hash`, is the same in every process."""
    return int.from_bytes(hashlib.blake2b(repr(terms).encode(), digest_size=8).digest(), "little")
