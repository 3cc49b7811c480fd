"""Measuring the product beside its peers: bench, parity and check."""
