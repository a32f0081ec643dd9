"""Memory for the tensors of recorded passes. It never moves, and all recordings share it."""

import weakref
from collections import defaultdict

import torch
from torch import Tensor


class _Slot:
    def __init__(self, size: int) -> None:
        self.memory = torch.empty(size, dtype=torch.uint8)
        self.array = self.memory.numpy()
        self.lease: weakref.ref[memoryview] | None = None

    @property
    def is_free(self) -> bool:
        return not self.lease or self.lease() is None


class Pool:
    """A slot is free again once its tensor and every view of that are gone.

    So each layer works in the memory that the last one left in the cache.
    """

    def __init__(self) -> None:
        self.by_size: dict[int, list[_Slot]] = defaultdict(list)
        self.by_address: dict[int, _Slot] = {}

    @property
    def is_in_use(self) -> bool:
        return not all(slot.is_free for slot in self.by_address.values())

    def empty_like(self, model: Tensor) -> Tensor:
        """With the same strides."""
        shape, strides = model.shape, model.stride()
        last = sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
        size = 1 << max((max(last, 0) + 1) * model.element_size() - 1, 63).bit_length()
        slot = next((it for it in self.by_size[size] if it.is_free), None)
        if slot is None:
            self.by_size[size].append(slot := _Slot(size))
            self.by_address[slot.memory.data_ptr()] = slot
        lease = slot.array.data  # The tensor's storage keeps it alive.
        slot.lease = weakref.ref(lease)
        return torch.frombuffer(lease, dtype=model.dtype).as_strided(shape, strides)

    def alias(self, tensor: Tensor) -> Tensor:
        """The same elements, for a recording to hold without keeping their slot from others."""
        slot = self.by_address.get(tensor.untyped_storage().data_ptr())
        if slot is None:
            return tensor
        place = tensor.shape, tensor.stride(), tensor.storage_offset()
        return slot.memory.view(tensor.dtype).as_strided(*place)
