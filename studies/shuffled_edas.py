"""A control for EDAS: the same shaping, given to the wrong rollouts at random."""

import zlib
from dataclasses import replace

import numpy as np

from outrider.algorithms.edas import Edas


class ShuffledEdas(Edas):
    """EDAS after the error classes of each group's wrong rollouts have been shuffled among them.

    The classes keep their sizes, so each group takes the same branch as under EDAS. A gain that
    survives the shuffle does not come from favouring rare errors.
    """

    def shape(self, group, advantages):
        # Seeded by the group's own tokens, so that a resumed run shuffles in the same way.
        tokens = np.concatenate([rollout.tokens for rollout in group.rollouts]).astype("<i4")
        rng, rollouts = np.random.default_rng(zlib.crc32(tokens.tobytes())), list(group.rollouts)
        wrong = np.flatnonzero(~group.correct)
        for ours, theirs in zip(wrong, rng.permutation(wrong), strict=True):
            rollouts[ours] = replace(rollouts[ours], verdict=group.rollouts[theirs].verdict)
        return super().shape(replace(group, rollouts=rollouts), advantages)
