"""Parties prove who they are with the certificates, keys and signatures of this package."""
