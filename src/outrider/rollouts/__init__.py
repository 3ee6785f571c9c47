"""Requests in, graded groups out."""
