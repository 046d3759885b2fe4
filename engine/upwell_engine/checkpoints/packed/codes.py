"""What GPTQ, AWQ and compressed-tensors share: codes packed in words, with a scale and a zero a group."""

import torch
import torch.nn.functional as F
from torch import Tensor

from upwell_engine.errors import LoadError
from upwell_engine.kernels.quantization import GROUP_MULTIPLE, Quantized, pack_nibbles


def words_for(count: int, bits: int) -> int:
    return -(-count * bits // 32)


def unpack(words: Tensor, bits: int, count: int) -> Tensor:
    """int32 [rows, words] to uint8 [rows, count]. A row is one stream of bits, from the lowest."""
    packed = words.flatten().contiguous().view(torch.uint8).view(len(words), -1)
    if 8 % bits == 0:
        fields = [packed >> shift & 2**bits - 1 for shift in range(0, 8, bits)]
        return torch.stack(fields, dim=2).flatten(1)[:, :count]
    # Eight codes fill `bits` bytes, and some lie across two.
    runs = F.pad(F.pad(packed, (0, -packed.shape[1] % bits)).unflatten(1, (-1, bits)), (0, 1))
    places = (divmod(index * bits, 8) for index in range(8))
    fields = [runs[..., byte] >> shift | runs[..., byte + 1] << 1 << 7 - shift for byte, shift in places]
    return (torch.stack(fields, dim=2) & 2**bits - 1).flatten(1)[:, :count]


def grouped(
    name: str,
    codes: Tensor,
    bits: int,
    group: int,
    scales: Tensor,
    zeros: Tensor | None = None,
    group_of_input: Tensor | None = None,
) -> Quantized:
    """A weight is (code - zero) * scale. Codes and zeros are uint8, and no zeros means the middle code.

    `codes` is [outputs, inputs], and `scales` and `zeros` are [outputs, groups].
    """
    outputs, inputs = codes.shape
    order, in_order = None, torch.arange(inputs, dtype=torch.int32) // group
    if group_of_input is not None and not torch.equal(group_of_input, in_order):
        sorted_groups, order = group_of_input.sort(stable=True)
        if not torch.equal(sorted_groups, in_order):
            raise LoadError(f"the g_idx of {name} does not put {group} inputs in each group")
        codes, order = codes.index_select(1, order), order.int()
    if group >= inputs:
        group = inputs + -inputs % (2 * GROUP_MULTIPLE)
    if group % GROUP_MULTIPLE:
        raise LoadError(f"{name} has a group size of {group}; Upwell needs a multiple of {GROUP_MULTIPLE}")
    middle = 2 ** (bits - 1)
    if zeros is not None and bool((zeros == middle).all()):
        zeros = None
    # The middle code becomes 8 at four bits, and 0 at eight.
    shift = (8 if bits <= 4 else 0) - middle
    codes = (F.pad(codes, (0, -inputs % group)) + shift % 256).contiguous()
    return Quantized(
        codes=pack_nibbles(codes) if bits <= 4 else codes.view(torch.int8),
        scales=scales,
        offsets=None,
        shape=(outputs, inputs),
        group=group,
        block=group,
        zeros=None if zeros is None else (zeros + shift % 256).view(torch.int8),
        order=order,
    )
