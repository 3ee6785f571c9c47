"""The run folder: its settings, logs, checkpoints and older formats."""
