"""Certificates, keys and signatures."""
