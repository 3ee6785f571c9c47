"""Two small tasks, each with a small model, on which a run takes minutes."""
