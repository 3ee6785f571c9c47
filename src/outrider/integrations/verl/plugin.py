"""Registers `algorithm.adv_estimator=outrider`. verl imports it as a `verl.plugins` entry point."""

from verl.trainer.ppo.core_algos import register_adv_est

from outrider.integrations.verl.estimator import Estimator

register_adv_est("outrider")(Estimator())
