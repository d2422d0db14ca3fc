"""The structures that the native kernels take, field for field as the C++ sources declare and describe them."""

from ctypes import Structure, c_double, c_int64, c_void_p


def _fields(kind: type, names: str) -> list[tuple[str, type]]:
    return [(name, kind) for name in names.split()]


class Matrix(Structure):
    _fields_ = (*_fields(c_void_p, "panels bias"), *_fields(c_int64, "outputs inputs type"))


class Batch(Structure):
    _fields_ = (
        ("tokens", c_int64),
        *_fields(c_void_p, "order sequences positions page_table"),
        *_fields(c_int64, "table_width page_size"),
    )


class Attention(Structure):
    _fields_ = (
        *_fields(c_int64, "heads key_heads size type"),
        *_fields(c_double, "scale softcap"),
        ("window", c_int64),
        ("sinks", c_void_p),
    )


class Norm(Structure):
    _fields_ = (("weight", c_void_p), ("eps", c_double))


class Layer(Structure):
    _fields_ = (
        *_fields(Norm, "attention_norm query_norm key_norm mlp_norm"),
        *_fields(Matrix, "qkv output gate_up down"),
        ("attention", Attention),
    )


class Pass(Structure):
    _fields_ = (
        *_fields(c_void_p, "x cos sin slots copies"),
        *_fields(c_int64, "copy_count chunk"),
        *_fields(c_void_p, "queries products staged"),
    )


class Tree(Structure):
    _fields_ = (
        *_fields(c_void_p, "query key value ends positions output lse scratch"),
        *_fields(c_int64, "tokens heads key_heads size window"),
        ("scale", c_double),
    )
