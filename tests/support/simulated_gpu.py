"""CUDA's streams, played on the CPU: a copy on a side stream arrives only once the main one has waited for it."""

import contextlib

import torch

GPU = torch.device("cuda", 0)


class Stream:
    def __init__(self):
        self.queued = []

    def record_event(self):
        return list(self.queued)

    def wait_event(self, copies):
        for target, source in copies:
            target.copy_(source)


class SimulatedGpu:
    def __init__(self, monkeypatch):
        self.main = self.current = Stream()
        self.side = Stream()
        self.uploaded = []  # each tensor that was sent on the side stream, as it is on the GPU
        self.guarded = []  # those that the allocator knows the main stream to use
        self._resident = []
        empty, self._to = torch.empty, torch.Tensor.to
        cuda = {
            "is_available": lambda: True,
            "current_device": lambda: 0,
            "device": lambda gpu: contextlib.nullcontext(),
            "stream": self._on_stream,
            "current_stream": lambda gpu: self.current,
        }
        for name, function in cuda.items():
            monkeypatch.setattr(torch.cuda, name, function)
        monkeypatch.setattr("feedline.runtime.delivery._side_stream", lambda gpu: self.side)
        monkeypatch.setattr(torch, "empty", lambda *shape, pin_memory=False, **options: empty(*shape, **options))
        monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: tensor)
        monkeypatch.setattr(torch.Tensor, "record_stream", lambda *arguments: self._record(*arguments))
        monkeypatch.setattr(torch.Tensor, "to", lambda *arguments, **options: self._move(*arguments, **options))

    def holds(self, tensor):
        return any(tensor is each for each in self._resident)

    @contextlib.contextmanager
    def _on_stream(self, stream):
        self.current = stream
        yield
        self.current = self.main

    def _record(self, tensor, stream):
        assert stream is self.main
        self.guarded.append(tensor)

    def _move(self, tensor, *arguments, **options):
        if not arguments or arguments[0] != GPU:
            return self._to(tensor, *arguments, **options)
        if self.holds(tensor):
            return tensor
        if self.current is self.main:
            self._resident.append(tensor.clone())
        else:
            assert options == {"non_blocking": True}
            self._resident.append(torch.full_like(tensor, 77))
            self.side.queued.append((self._resident[-1], tensor))
            self.uploaded.append(self._resident[-1])
        return self._resident[-1]
