"""The one path that samples responses and grades them, for training and evaluation."""
