"""The methods that other trainers cannot run."""

RAGGED = {
    "dars": "samples more rollouts for hard problems",
    "dapo": "replaces groups that are all correct or all wrong with new problems",
    "second-chance": "samples all-wrong groups again",
    "svs": "adds problems that the model writes",
    "psra": "splits a problem's rollouts between strategies, in groups of different sizes",
    "rehearsal": "adds stored solutions to the batch",
    "outrider": "samples all-wrong groups again and adds stored solutions to the batch",
}
"""What each does that a fixed number of rollouts for a fixed list of prompts rules out."""
