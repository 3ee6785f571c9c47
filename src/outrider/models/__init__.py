"""Models from `transformers`, and the attention that the sampler and the learner share."""
