"""Streams and events. All work runs at once and in order, so a missing wait cannot show."""

import torch


class Event:
    def record(self, stream=None):
        pass

    def synchronize(self):
        pass


class Stream:
    stream_id, device_index, device_type = 0, 0, 1

    def __init__(self, priority=0):
        pass

    def is_capturing(self):
        return torch.cuda.is_current_stream_capturing()

    def record_event(self):
        return Event()

    def wait_event(self, event):
        assert isinstance(event, Event)

    def wait_stream(self, stream):
        assert isinstance(stream, Stream)

    def synchronize(self):
        pass
