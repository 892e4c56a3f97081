"""Puts values into strided views of poisoned buffers, and checks afterwards what was written where."""

import torch

from conformance.schedules import pack_of

# A NaN in every float dtype, and an index of -1.
POISON = 0xFF
# A multiple of every alignment that a kernel looks for.
GUARD_BYTES = 256

WRITABLE = ("packed", "padded", "ragged", "stepped", "misaligned", "transposed", "permuted", "channels_last")
# The dimensions that get stride 0.
BROADCASTS = {"broadcast_first": slice(0, 1), "broadcast_last": slice(-1, None), "broadcast_all": slice(None)}
LAYOUTS = (*WRITABLE, *BROADCASTS)


def values_under(layout, values):
    """What a view of that layout can hold of `values`: a broadcast repeats its first slice."""
    if layout not in BROADCASTS:
        return values
    index = [slice(None)] * values.dim()
    for dim in range(values.dim())[BROADCASTS[layout]]:
        index[dim] = slice(0, 1)
    return values[tuple(index)].expand(values.shape).contiguous()


def strides_of(layout, shape, pack):
    assert layout in LAYOUTS, layout
    dims = list(range(len(shape)))
    outermost_first = {
        "transposed": dims[::-1],
        "permuted": dims[:-3] + dims[-3:-1][::-1] + dims[-1:],  # [B, H, S, D] stored as [B, S, H, D]
        "channels_last": dims[:1] + dims[2:] + dims[1:2],
    }.get(layout, dims)
    repeated = dims[BROADCASTS[layout]] if layout in BROADCASTS else []
    strides = [0] * len(shape)
    stride = 2 if layout == "stepped" else 1
    for dim in reversed(outermost_first):
        if dim not in repeated:
            # Padding keeps any two dimensions from merging. Ragged rows also differ in alignment.
            padding = {"padded": pack if dim == dims[-1] else 1, "ragged": 3 if dim == dims[-1] else 0}.get(layout, 0)
            strides[dim] = stride
            stride *= max(shape[dim], 1) + padding
    return strides


class Placed:
    """A `view` on a device whose gaps and surroundings are poison. Without values the view is poison too."""

    def __init__(self, like, layout, device, *, filled=True, guard_bytes=GUARD_BYTES):
        self.dtype, self.shape = like.dtype, like.shape
        self.strides = strides_of(layout, like.shape, pack_of(like.dtype))
        span = 1 + sum((size - 1) * stride for size, stride in zip(like.shape, self.strides, strict=True))
        guard = guard_bytes // like.itemsize
        self.offset = guard + (layout == "misaligned")
        elements = self.offset + (span if like.numel() else 0) + guard
        self.before = torch.full((elements * like.itemsize,), POISON, dtype=torch.uint8)
        if filled:
            once = tuple(slice(None) if stride else slice(0, 1) for stride in self.strides)
            self.view_of(self.before)[once] = like[once]
        self.buffer = self.before.to(device, non_blocking=True, copy=True)
        self.view = self.view_of(self.buffer).detach()

    def view_of(self, buffer):
        return buffer.view(self.dtype).as_strided(self.shape, self.strides, self.offset)

    def is_unchanged(self, fetched_buffer):
        return torch.equal(fetched_buffer, self.before)

    def only_view_changed(self, fetched_buffer):
        restored = fetched_buffer.clone()
        self.view_of(restored).copy_(self.view_of(self.before))
        return self.is_unchanged(restored)


def fetch(*groups):
    """CPU copies of some dictionaries of tensors, for one synchronisation: a shared GPU makes each one dear."""
    copies = [{name: tensor.detach().to("cpu", non_blocking=True) for name, tensor in g.items()} for g in groups]
    if any(tensor.is_cuda for group in groups for tensor in group.values()):
        torch.cuda.current_stream().synchronize()
    return copies
