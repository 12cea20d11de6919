"""Everything that differs between a CPU and a CUDA device, apart from the collectives."""

import os
from collections.abc import Callable
from typing import Any

import torch

Wait = Callable[[], None]
"""Completes work that was started earlier. Its results may be used once this returns."""


def no_wait() -> None:
    """The `Wait` of work that is already complete."""


class Accelerator:
    """This process's compute device, under the method names of DeepSpeed's `get_accelerator()`."""

    def __init__(self) -> None:
        self._cuda = torch.cuda.is_available() and os.environ.get("DS_ACCELERATOR") != "cpu"
        self._api: Any = torch.cuda if self._cuda else torch.cpu

    def device_name(self, device_index: int | None = None) -> str:
        if not self._cuda:
            return "cpu"
        return "cuda" if device_index is None else f"cuda:{device_index}"

    def current_device(self) -> int | str:
        return torch.cuda.current_device() if self._cuda else "cpu"

    def current_device_name(self) -> str:
        return f"cuda:{torch.cuda.current_device()}" if self._cuda else "cpu"

    def set_device(self, device_index: int) -> None:
        self._api.set_device(device_index)

    def device_count(self) -> int:
        return int(self._api.device_count())

    def is_available(self) -> bool:
        return True

    def is_bf16_supported(self) -> bool:
        return not self._cuda or torch.cuda.is_bf16_supported()

    def is_fp16_supported(self) -> bool:
        return True

    def communication_backend_name(self) -> str:
        return "nccl" if self._cuda else "gloo"

    def synchronize(self) -> None:
        self._api.synchronize()

    def empty_cache(self) -> None:
        if self._cuda:
            torch.cuda.empty_cache()

    def manual_seed(self, seed: int) -> None:
        self._generator().manual_seed(seed)

    def manual_seed_all(self, seed: int) -> None:
        torch.manual_seed(seed)

    def get_rng_state(self) -> torch.Tensor:
        return self._generator().get_state()

    def set_rng_state(self, state: torch.Tensor) -> None:
        self._generator().set_state(state)

    def _generator(self) -> torch.Generator:
        if not self._cuda:
            return torch.default_generator
        index = torch.cuda.current_device()  # call this first: it fills `default_generators`
        return torch.cuda.default_generators[index]


def get_accelerator() -> Accelerator:
    return Accelerator()


def compute_device() -> torch.device:
    return torch.device(Accelerator().current_device_name())


class SideStream:
    """A second CUDA stream, whose work overlaps with computation. On a CPU the work runs immediately."""

    def __init__(self, device: torch.device) -> None:
        self._api: Any = torch.cuda
        self._device = device
        self._stream = self._api.Stream(device) if device.type == "cuda" else None

    def run(self, work: Callable[[], None]) -> Wait:
        if self._stream is None:
            work()
            return no_wait
        self._stream.wait_stream(self._api.current_stream(self._device))
        with self._api.stream(self._stream):
            work()
        done = self._stream.record_event()
        # The caching allocator could reuse the memory of tensors that this stream still reads.
        # Keeping `work`, which refers to them, until the compute stream has waited prevents that.
        in_use = [work]

        def wait() -> None:
            self._api.current_stream(self._device).wait_event(done)
            in_use.clear()

        return wait
