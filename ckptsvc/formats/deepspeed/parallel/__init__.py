"""Joining pipeline stages and tensor-parallel ranks into one model."""
