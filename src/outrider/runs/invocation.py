"""The setup around every command, whether it is called from Python or from the command line."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from outrider import console, distributed
from outrider.config.engine import EngineConfig
from outrider.config.grading import Output


@contextmanager
def invocation(config: Output) -> Iterator[None]:
    """Join the other ranks, if the command runs a model, and show its messages."""
    with ExitStack() as stack:
        if isinstance(config, EngineConfig):
            # Offloading needs a process group even when there is only one rank.
            offload = getattr(config, "offload", False)
            stack.enter_context(distributed.joined(config.device, config.rank_timeout, offload))
        stack.enter_context(console.showing(config.quiet))
        yield
