"""Weighted token sequences in, new weights out."""
