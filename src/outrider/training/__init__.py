"""The training loop, the learner and what a run does between its steps."""
