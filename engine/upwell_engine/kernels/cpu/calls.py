"""The structures of csrc/calls.h, field for field."""

import ctypes
from typing import Any, ClassVar

import torch
from torch import Tensor

INTERFACE_VERSION = 10

TYPES: dict[torch.dtype | str, int] = {
    torch.float32: 0,
    torch.float16: 1,
    torch.bfloat16: 2,
    "int8": 3,
    "int4": 4,
    "rounding bfloat16": 5,
}
ACTIVATIONS = {None: 0, "silu": 1, "gelu": 2, "gelu_tanh": 3, "relu": 4}

Address = ctypes.c_void_p
Integer = ctypes.c_int64


def _fields(**types: Any) -> list[tuple[str, Any]]:
    return list(types.items())


class Structure(ctypes.Structure):
    """Takes a tensor or another structure for an address, and keeps it alive."""

    def __init__(self, **values: Any) -> None:
        self.referents: dict[str, Any] = {}
        self.update(**values)

    def update(self, **values: Any) -> None:
        self.referents.update(values)
        for name, value in values.items():
            if isinstance(value, Tensor):
                value = value.data_ptr()
            elif isinstance(value, Structure) and not isinstance(getattr(self, name), Structure):
                value = ctypes.addressof(value)
            setattr(self, name, value)


class Arguments(Structure):
    kind: ClassVar[int]


class Rows(Structure):
    _fields_ = _fields(indices=Address, count=Integer)


class Batch(Structure):
    _fields_ = _fields(
        positions=Address,
        slots=Address,
        query_offsets=Address,
        context_lengths=Address,
        page_table=Address,
        sequences=Integer,
        table_width=Integer,
        state_reads=Address,
        state_writes=Address,
    )


class Weights(Structure):
    _fields_ = _fields(
        data=Address,
        type=Integer,
        outputs=Integer,
        inputs=Integer,
        gated=Integer,
        activation=Integer,
        bias=Address,
    )


class Grouped(Structure):
    _fields_ = _fields(
        layer=Weights,
        bits=Integer,
        group=Integer,
        block=Integer,
        has_offsets=Integer,
        has_multipliers=Integer,
        has_zeros=Integer,
        is_float4=Integer,
        order=Address,
    )


class Adapters(Structure):
    _fields_ = _fields(table=Address, capacity=Integer, type=Integer, slots=Address)


class Norm(Structure):
    _fields_ = _fields(weight=Address, bias=Address, eps=ctypes.c_double)


class Attention(Structure):
    _fields_ = _fields(
        heads=Integer,
        kv_heads=Integer,
        head_dim=Integer,
        window=Integer,
        scale=ctypes.c_double,
        rope=Address,
        rope_positions=Integer,
        rope_width=Integer,
        query_norm=Norm,
        key_norm=Norm,
        value_norm=Norm,
        softcap=ctypes.c_double,
        sinks=Address,
        horizons=Address,
        stores=Integer,
        cache=Address,
        cache_type=Integer,
        pages=Integer,
        page_size=Integer,
    )


class Pack(Arguments):
    kind = 0
    _fields_ = _fields(
        weights=Weights, source=Address, source_type=Integer, row_stride=Integer, column_stride=Integer
    )


class Embed(Arguments):
    kind = 1
    _fields_ = _fields(rows=Address, table=Weights, y=Address)


class AddNorm(Arguments):
    kind = 2
    _fields_ = _fields(
        rows=Address, norm=Norm, width=Integer, x=Address, residual=Address, y=Address, total=Address
    )


class Linear(Arguments):
    kind = 3
    _fields_ = _fields(rows=Address, weights=Weights, x=Address, y=Address, adapters=Adapters)


class RopeAndStore(Arguments):
    kind = 4
    _fields_ = _fields(rows=Address, batch=Address, attention=Attention, x=Address, y=Address)


class Attend(RopeAndStore):
    kind = 5


class TakeRows(Arguments):
    kind = 6
    _fields_ = _fields(rows=Address, source_rows=Address, width=Integer, x=Address, y=Address)


class Sample(Arguments):
    kind = 7
    _fields_ = _fields(
        rows=Integer,
        vocabulary=Integer,
        logits=Address,
        temperature=Address,
        top_k=Address,
        top_p=Address,
        min_p=Address,
        keys=Address,
        tokens=Address,
    )


class PackGrouped(Arguments):
    kind = 8
    _fields_ = _fields(
        matrix=Grouped, codes=Address, scales=Address, offsets=Address, multipliers=Address, zeros=Address
    )


class EmbedGrouped(Arguments):
    kind = 9
    _fields_ = _fields(rows=Address, table=Grouped, y=Address)


class LinearGrouped(Arguments):
    kind = 10
    _fields_ = _fields(rows=Address, weights=Grouped, x=Address, y=Address, adapters=Adapters)


class Join(Arguments):
    kind = 11
    _fields_ = _fields(
        rows=Address,
        left_width=Integer,
        right_width=Integer,
        multiply=Integer,
        left=Address,
        right=Address,
        y=Address,
    )


class DeltaRule(Arguments):
    kind = 12
    _fields_ = _fields(
        rows=Address,
        batch=Address,
        key_heads=Integer,
        value_heads=Integer,
        key_dim=Integer,
        value_dim=Integer,
        taps=Integer,
        convolution=Address,
        decay_rates=Address,
        step_biases=Address,
        norm=Norm,
        states=Address,
        slots=Integer,
        slot_stride=Integer,
        x=Address,
        gates=Address,
        y=Address,
    )


class SigmoidGate(Arguments):
    kind = 13
    _fields_ = _fields(rows=Address, width=Integer, x=Address, gates=Address, y=Address)


class Mixture(Structure):
    _fields_ = _fields(
        count=Integer,
        chosen=Integer,
        normalize=Integer,
        activation=Integer,
        alpha=ctypes.c_double,
        limit=ctypes.c_double,
        up=ctypes.POINTER(Grouped),
        down=ctypes.POINTER(Grouped),
        router_bias=Address,
        scales=Address,
    )


class Experts(Arguments):
    kind = 14
    _fields_ = _fields(
        mixture=Mixture,
        rows=Address,
        scores_width=Integer,
        x=Address,
        scores=Address,
        shared=Address,
        y=Address,
    )


class AddScale(Arguments):
    kind = 15
    _fields_ = _fields(
        rows=Address,
        width=Integer,
        factor=ctypes.c_double,
        softcap=ctypes.c_double,
        x=Address,
        residual=Address,
        y=Address,
    )


class Call(ctypes.Structure):
    _fields_ = _fields(kind=Integer, arguments=Address)


def call_list(calls: list[Arguments]) -> ctypes.Array[Call]:
    array = (Call * len(calls))(*(Call(call.kind, ctypes.addressof(call)) for call in calls))
    vars(array)["referents"] = calls
    return array
