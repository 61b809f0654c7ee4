"""A naive NumPy interpreter of graphs, which shares no arithmetic with the product.

Results have the bits that a library must give, except those of `INEXACT`, which are computed in
float64 and rounded once.
"""

import math
import operator
from functools import partial, reduce

import numpy as np

from qcompile.graph import (
    SIGNATURE,
    attributes_of,
    bindings_of,
    dims,
    dtype_of,
    op_name,
    operands_of,
    results_of,
    shape_of,
    signature_of,
    value_of,
)
from tests import reference_blocks, reference_indexed
from tests.reference_attention import append, attention
from tests.tensorflow.reference import fake_quant

INEXACT = {
    f"relax.{name}"
    for name in ("exp", "log", "sigmoid", "tanh", "erf", "power", "nn.conv2d", "matmul")
} | {"relax.sin", "relax.cos", "relax.atan2", "qcompile.attention"}


def evaluate(module, *inputs, function="main", sizes=None):
    """What the function returns for these inputs."""
    values = trace(module, *inputs, function=function, sizes=sizes)
    return [_read(values, result) for result in results_of(module[function])]


def trace(module, *inputs, function="main", sizes=None):
    """The value of every parameter and variable of the function."""
    values, tuples, sizes = {}, {}, dict(sizes or {})
    counts = _counts(module)
    for param, array in zip(module[function].params, inputs, strict=True):
        for extent, size in zip(shape_of(param), np.shape(array), strict=True):
            sizes |= {v: size for v in dims.variables_of(extent) if v not in sizes}
        values[param] = _checked(param, np.asarray(array), sizes)
    for var, call in bindings_of(module[function]):
        arrays = [_read(values, operand) for operand in operands_of(call)]
        if op_name(call) in CONTROL_FLOW:
            run = partial(_run_body, module, sizes)
            values[var] = np.True_
            attributes = {key: _at(value, sizes) for key, value in attributes_of(call).items()}
            tuples[var] = CONTROL_FLOW[op_name(call)](run, *arrays, **attributes)
        elif op_name(call) == "qcompile.result":
            values[var] = _checked(var, tuples[call.args[0]][attributes_of(call)["index"]], sizes)
        elif op_name(call):
            with np.errstate(all="ignore"):
                values[var] = _checked(var, np.asarray(_apply(call, arrays, sizes)), sizes)
            sizes |= {variable: int(values[var]) for held, variable in counts if held.same_as(var)}
    return values


def _run_body(module, sizes, name, *arguments):
    return evaluate(module, *arguments, function=name, sizes=sizes)


def _if(run, condition, *operands, otherwise, then):
    return run(then if condition else otherwise, *operands)


def _loop(run, *operands, body, length, carried, sequences=0, reverse=False, stops=False):
    values, others, entries = operands[:carried], operands[carried + sequences :], {}
    for at in range(length)[:: -1 if reverse else 1]:
        if stops and not values[0]:
            break
        rows = [x[at] for x in operands[carried : carried + sequences]]
        results = run(body, *values, *rows, *others)
        values, entries[at] = results[:carried], results[carried:]
    stacks = zip(*(entries[at] for at in sorted(entries)), strict=True)
    return [*values, *map(np.stack, stacks)]


CONTROL_FLOW = {
    "qcompile.if": _if,
    "qcompile.scan": _loop,
    "qcompile.while": partial(_loop, stops=True),
}


def _counts(module):
    """The variables whose values are sizes, each with the size that it binds."""
    if SIGNATURE not in (module["main"].attrs or {}):
        return []
    signature = signature_of(module)
    results = results_of(module["main"])[len(signature.outputs) + len(signature.checks) :]
    return [(var, count.variable) for var, count in zip(results, signature.counts, strict=False)]


def _at(value, sizes):
    """A shape or an attribute, with numbers for its run-time extents."""
    if isinstance(value, tuple):
        return tuple(_at(item, sizes) for item in value)
    return dims.substitute(value, sizes) if isinstance(value, dims.Dim) else value


def _read(values, tensor):
    known = value_of(tensor)
    return values[tensor] if known is None else known


def _checked(var, array, sizes):
    found, declared = (array.shape, array.dtype.name), (_at(shape_of(var), sizes), dtype_of(var))
    assert found == declared, f"{var.name} is {found}, but is declared {declared}"
    return array


def _apply(call, arrays, sizes):
    name, attributes = op_name(call), attributes_of(call)
    if name in ("relax.reshape", "relax.broadcast_to"):
        attributes = {"shape": shape_of(call)}
    if name == "relax.strided_slice":
        attributes = {"bounds": [[int(v) for v in part.fields] for part in call.args[1:]]}
    return OPS[name](*arrays, **{key: _at(value, sizes) for key, value in attributes.items()})


def _sized_slice(x, starts, steps, shape):
    runs = zip(starts, steps, shape, strict=True)
    return x[np.ix_(*(start + step * np.arange(count) for start, step, count in runs))]


def _filter_weights(at, radius, slope, extent, stretch, repeat_edges):
    reach, at = math.ceil(radius * stretch), np.float64(at)[:, None]
    sources = np.floor(at) + np.arange(1 - reach, reach + 1)
    d = np.abs(sources - at) / stretch
    cubic = np.where(
        d <= 1, (slope + 2) * d**3 - (slope + 3) * d**2 + 1, slope * (d**3 - 5 * d**2 + 8 * d - 4)
    )
    counts = (d < radius) & (bool(repeat_edges) | (sources >= 0) & (sources < extent))
    weights = np.where(counts, 1 - d if radius == 1 else cubic, 0)
    return np.float32(weights / weights.sum(1, keepdims=True))


def _sizes(values, denominators, shape, dtype):
    exact = np.divide(values, denominators) if "float" in dtype else np.array(values)
    return exact.astype(str(dtype)).reshape(shape)


def _weighted_sum(offset, shift, *terms, dtype, high_shift=None):
    if high_shift is not None:
        parts = zip(terms[::3], terms[1::3], terms[2::3], strict=True)
        terms = [each for x, low, high in parts for each in (x, np.int64(high) * 2**16 + low)]
    total = offset + sum(
        x.astype(np.int64) * weight for x, weight in zip(terms[::2], terms[1::2], strict=True)
    )
    limits = np.iinfo(str(dtype))
    return np.clip(total.astype(offset.dtype) >> shift, limits.min, limits.max).astype(str(dtype))


def _to_quantized(scaled, zero):
    limits = np.iinfo(zero.dtype)
    q = np.rint(scaled).astype(np.float64) + zero
    q = np.where(np.isnan(q), limits.min, q)
    return np.clip(q, limits.min, limits.max).astype(zero.dtype)


def _away(x):
    x = x.astype(np.float64)
    return np.where(np.abs(x - np.trunc(x)) == 0.5, np.trunc(x) + np.sign(x), np.rint(x))


def _centered(q, zero):
    return q.astype(np.int64) - zero.astype(np.int64)


def _dequantize(q, scale, zero, **_):
    wide = np.int64 if q.dtype == np.int64 else np.int32
    return _centered(q, zero).astype(wide).astype(np.float32) * scale


def _fraction_product(a, b):
    return _int32(a.astype(np.int64) * b + 2**30 >> 31)


def _rounded_product(x, factor, count):
    return _int32((x.astype(np.int64) * factor >> count - 1) + 1 >> 1)


def _rounding_shift(x, count):
    return _int32(_away(x / 2.0 ** (count & 31)))


def _requantize(acc, multiplier, zero, correction=None, magic=False, **_):
    if correction is not None:
        return _to_quantized(
            np.float32(np.float64(acc.view(np.float32)) * multiplier + correction), zero
        )
    real = acc.view(np.float32) - np.float32(1.5 * 2**23) if magic else np.float32(acc)
    return _to_quantized(real * multiplier, zero)


def _requantize_fixed(acc, multiplier, shift, zero, *nudges):
    nudge = np.where(acc < 0, nudges[-1], nudges[0])
    return _to_quantized(((acc.astype(np.int64) * multiplier >> 30) + nudge) >> shift, zero)


def _combine(a, b, operation, left, right):
    def term(q, zero, lift, multiplier, shift):
        lifted = (q.astype(np.int64) - zero) << lift
        return _rounding_shift(_fraction_product(lifted, multiplier), shift)

    return getattr(operator, operation)(term(a, *left), term(b, *right))


def _taps(x, size, strides, padding, dilation, outside):
    """What each tap of a window sees from every output position, in row-major order."""
    top, left, bottom, right = padding
    x = np.pad(x, [(0, 0), (top, bottom), (left, right), (0, 0)], constant_values=outside)
    reach = [(k - 1) * d + 1 for k, d in zip(size, dilation, strict=True)]
    windows = np.lib.stride_tricks.sliding_window_view(x, reach, axis=(1, 2))
    windows = windows[:, :: strides[0], :: strides[1], :, :: dilation[0], :: dilation[1]]
    return [windows[..., r, s] for r in range(size[0]) for s in range(size[1])]


def _convolve(x, w, strides, padding, dilation, groups, **_):
    """In float64, which is quick and holds any sum of products of bytes exactly."""
    outputs, rows, columns, depth = w.shape
    taps = _taps(x.astype(np.float64), (rows, columns), strides, padding, dilation, 0)
    weights = w.astype(np.float64).reshape(groups, outputs // groups, rows * columns, depth)
    total = 0
    for t, seen in enumerate(taps):
        grouped = seen.reshape(-1, groups, depth).transpose(1, 0, 2)
        total = total + grouped @ weights[:, :, t].transpose(0, 2, 1)
    return total.transpose(1, 0, 2).reshape(*taps[0].shape[:3], outputs)


def _int32(acc):
    return acc.astype(np.int64).astype(np.int32)


def _conv2d(x, w, x_zero, w_zero, **geometry):
    return _int32(_convolve(_centered(x, x_zero), _centered(w, w_zero), **geometry))


def _matmul(a, b, a_zero, b_zero):
    return _int32(_centered(a, a_zero).astype(np.float64) @ _centered(b, b_zero).astype(np.float64))


def _sum_pool(x, zero, **window):
    x = x - zero if x.dtype == np.float32 else _centered(x, zero).astype(np.int32)
    return reduce(np.add, _taps(x, outside=0, **window))


def _max_pool(x, pool_size, strides, padding, dilation, **_):
    lowest = -np.inf if x.dtype == np.float32 else np.iinfo(x.dtype).min
    taps = np.stack(_taps(x, pool_size, strides, padding, dilation, lowest))
    peak = np.fmax.reduce(taps)
    return np.where(peak == lowest, taps.max(0), peak)


def _min_max(name, x, axis, keepdims):
    """NaN is skipped."""
    if x.dtype == np.float32:
        x = np.where(np.isnan(x), np.float32(-np.inf if name == "max" else np.inf), x)
    limits = np.iinfo(x.dtype) if x.dtype.kind in "iu" else None
    ends = (limits.min, limits.max) if limits else (-np.inf, np.inf)
    return getattr(np, name)(x, axis, keepdims=bool(keepdims), initial=ends[name == "min"])


def _hybrid_zero_point(low, high):
    scale = np.float64(high - low) / 255
    below, above = low / scale, high / scale
    zero = np.where(128 + np.abs(below) < 127 + np.abs(above), -128 - below, 127 - above)
    return _to_quantized(_away(zero), np.int8(0))


def _resample(x, sources, weights, axis):
    broadcast_shape = (-1,) + (1,) * (x.ndim - axis - 1)
    terms = (
        np.take(x, source, axis, mode="clip") * weight.reshape(broadcast_shape)
        for source, weight in zip(sources.T, weights.T, strict=True)
    )
    return reduce(np.add, terms)


def _maximum(a, b):
    return np.where(a < b, b, a)


def _minimum(a, b):
    return np.where(b < a, b, a)


def _divide(a, b):
    if a.dtype.kind == "f":
        return a / b
    b = np.where(b == 0, 1, b)
    return (a - np.fmod(a, b)) // b


def _astype(x, dtype):
    dtype = np.dtype(str(dtype))
    if x.dtype.kind != "f" or dtype.kind in "fb":
        return x.astype(dtype)
    wide = dtype if dtype.itemsize >= 4 else np.dtype(np.int32)
    limits = np.iinfo(wide)
    top = np.nextafter(np.float32(limits.max), np.float32(0))
    x = np.clip(np.where(np.isnan(x), 0, x), np.float32(limits.min), top)
    return x.astype(wide).astype(dtype)


def _in_float64(function):
    return lambda *arrays, **attributes: np.float32(
        function(*(a.astype(np.float64) for a in arrays), **attributes)
    )


def _slice(x, bounds):
    index = [slice(None)] * x.ndim
    for axis, *limits in zip(*bounds, strict=True):
        index[axis] = slice(*limits)
    return x[tuple(index)]


def _pad(x, pad_width, pad_value, pad_mode):
    return np.pad(x, np.reshape(pad_width, (-1, 2)), pad_mode, constant_values=pad_value)


def _ordered(ufunc, x, axis, keepdims):
    """Row-major order, except that a last axis of 32 or more is reduced as 16 interleaved parts."""
    axes = sorted({a % x.ndim for a in (range(x.ndim) if axis is None else axis)})
    shape = [1 if a in axes else n for a, n in enumerate(x.shape) if keepdims or a not in axes]
    if not x.size:
        return np.full(shape, ufunc.identity, x.dtype)
    parts = 16 if x.ndim - 1 in axes and x.shape[-1] >= 32 else 1
    if parts > 1:
        widths = [(0, 0)] * (x.ndim - 1) + [(0, -x.shape[-1] % parts)]
        x = np.pad(x, widths, constant_values=ufunc.identity)
    x = np.moveaxis(x, axes, range(-len(axes), 0)).reshape(math.prod(shape), -1, parts)
    for _ in range(2):
        x = ufunc.accumulate(x, axis=1, dtype=x.dtype)[:, -1]
    return x.reshape(shape)


def _position(name, x, axis, keepdims):
    return np.argmax(x == _min_max(name, x, axis, True), axis, keepdims=keepdims).astype(np.int64)


def _short_product(a, b):
    return np.floor(a * (b / 2**15) + 0.5).astype(np.int64)


def _two_over_one_plus_exp(size, integer_bits):
    """2 / (1 + exp(-size)) with 13 fractional bits, rounded as in gemmlowp's 16-bit functions."""
    quarters, part = np.divmod(size - 1, 2 ** (13 - integer_bits))
    t = 4096 - (part + 1) * 2**integer_bits
    square = _short_product(t, t)
    higher = _away(_short_product(square, square) / 4) + _short_product(square, t)
    series = t + _away((_short_product(higher, 10923) + square) / 2)
    exp = np.minimum(28918 + _short_product(series, 28918), 32767)
    for bit, factor in enumerate([25520, 19875, 12055, 4435, 600, 11, 0, 0, 0]):
        exp = np.where(quarters >> bit & 1, _short_product(exp, factor), exp)
    half = (exp + 32768) // 2
    y = 23130 + _short_product(half, -15420)
    for _ in range(3):
        y = y + 4 * _short_product(y, 8192 - _short_product(half, y))
    return y


def _gate_logistic(x):
    y = np.minimum(2 * _two_over_one_plus_exp(np.abs(x), 3), 32767)
    return _int32(np.select([x > 0, x < 0], [y, 32767 - y], 16384))


def _gate_tanh(x, integer_bits):
    y = 4 * (_two_over_one_plus_exp(np.abs(x), integer_bits + 1) - 8192)
    return _int32(np.sign(x) * np.minimum(y, 32767))


def _top_positions(rows, count, largest):
    def ranked(row):
        keys = [(v != v, 0 if v != v else -v if largest else v) for v in row.tolist()]
        return sorted(range(len(row)), key=keys.__getitem__)[:count]

    return np.array([ranked(row) for row in rows], np.int32).reshape(len(rows), count)


def _overlap(a, b):
    areas = [np.prod(box[2:] - box[:2]) for box in (a, b)]
    common = np.prod(np.maximum(np.minimum(a[2:], b[2:]) - np.maximum(a[:2], b[:2]), 0))
    return common / (areas[0] + areas[1] - common) if min(areas) > 0 else 0


def _suppress(scores, _, corners, count, per_class, lowest_score, most_overlap):
    found = []
    for label, column in enumerate(scores.T):
        kept = []
        for box in sorted(np.flatnonzero(column >= lowest_score), key=lambda box: -column[box]):
            overlaps = (_overlap(corners[:, box], corners[:, other]) for other in kept)
            if len(kept) < per_class and not any(each > most_overlap for each in overlaps):
                kept.append(box)
        found += [(box, label) for box in kept]
    found.sort(key=lambda pair: -scores[pair])
    return np.array((found + [(-1, -1)] * count)[:count], np.int32).T


_SAME_IN_NUMPY = (  # noqa: SIM905
    "add subtract multiply negative abs floor ceil sqrt equal not_equal less less_equal greater "
    "greater_equal isnan logical_and logical_or logical_xor logical_not where"
).split()

OPS = {
    **{f"relax.{name}": getattr(np, name) for name in _SAME_IN_NUMPY},
    "relax.divide": _divide,
    "relax.right_shift": lambda x, count: x >> (count & (8 * x.itemsize - 1)),
    "relax.left_shift": lambda x, count: x << (count & (8 * x.itemsize - 1)),
    **{f"relax.bitwise_{name}": getattr(np, f"bitwise_{name}") for name in ("and", "or", "xor")},
    "relax.sin": _in_float64(np.sin),
    "relax.cos": _in_float64(np.cos),
    "relax.atan2": _in_float64(np.arctan2),
    **reference_indexed.OPS,
    "relax.maximum": _maximum,
    "relax.minimum": _minimum,
    "relax.sign": np.sign,
    "relax.round": np.rint,
    "relax.astype": _astype,
    "relax.power": _in_float64(np.power),
    "relax.exp": _in_float64(np.exp),
    "relax.log": _in_float64(np.log),
    "relax.tanh": _in_float64(np.tanh),
    "relax.erf": _in_float64(np.vectorize(math.erf, otypes=[np.float64])),
    "relax.sigmoid": _in_float64(lambda x: 1 / (1 + np.exp(-x))),
    "relax.reshape": lambda x, shape: x.reshape(shape),
    "relax.broadcast_to": np.broadcast_to,
    "relax.permute_dims": np.transpose,
    "relax.strided_slice": _slice,
    "relax.concat": lambda *parts, axis: np.concatenate(parts, axis),
    "relax.nn.pad": _pad,
    "relax.take": lambda x, indices, axis, **_: np.take(x, indices, axis, mode="clip"),
    "relax.sum": partial(_ordered, np.add),
    "relax.prod": partial(_ordered, np.multiply),
    "relax.max": partial(_min_max, "max"),
    "relax.min": partial(_min_max, "min"),
    "relax.argmax": partial(_position, "max"),
    "relax.argmin": partial(_position, "min"),
    "relax.nn.conv2d": _in_float64(_convolve),
    "relax.matmul": _in_float64(lambda a, b, **_: a @ b),
    "relax.nn.max_pool2d": _max_pool,
    "qcompile.filter_weights": _filter_weights,
    "qcompile.pad": _pad,
    "qcompile.slice": _sized_slice,
    "qcompile.sizes": _sizes,
    "qcompile.arange": lambda count, dtype: np.arange(count, dtype=str(dtype)),
    "qcompile.fake_quant": fake_quant,
    "qcompile.append": append,
    "qcompile.attention": attention,
    "qcompile.conv2d": _conv2d,
    "qcompile.matmul": _matmul,
    "qcompile.quantize_blocks": reference_blocks.quantize_blocks,
    "qcompile.block_matmul": reference_blocks.block_matmul,
    "qcompile.block_take": reference_blocks.block_take,
    "qcompile.sum_pool": _sum_pool,
    "qcompile.resample": _resample,
    "qcompile.quantize": lambda x, scale, zero, **_: _to_quantized(x / scale, zero),
    "qcompile.quantize_away": lambda scaled, zero: _to_quantized(_away(scaled), zero),
    "qcompile.widen_half": lambda bits, kind: bits.view(str(kind)).astype(np.float32),
    "qcompile.narrow_half": lambda x, kind: (
        np.where(np.isnan(x), np.float32("nan"), x).astype(str(kind)).view(np.uint16)
    ),
    "qcompile.dequantize": _dequantize,
    "qcompile.requantize": _requantize,
    "qcompile.hybrid_zero_point": _hybrid_zero_point,
    "qcompile.scale_by_product": lambda acc, a, b: np.float32(acc) * (a * b),
    "qcompile.fmod": np.fmod,
    "qcompile.floor_divide": lambda a, b: np.float32(np.floor(np.float64(a) / b)),
    "qcompile.centered_product": lambda a, y, b, z, **_: np.int32(
        _centered(a, y) * _centered(b, z)
    ),
    "qcompile.weighted_sum": _weighted_sum,
    "qcompile.fraction_product": _fraction_product,
    "qcompile.rounded_product": _rounded_product,
    "qcompile.rounding_shift": _rounding_shift,
    "qcompile.leading_zeros": lambda x: _int32(32 - np.frexp(x.astype(np.uint32) * 1.0)[1]),
    "qcompile.requantize_fixed": _requantize_fixed,
    "qcompile.requantize_float64": lambda acc, scale, zero: _to_quantized(_away(acc * scale), zero),
    "qcompile.combine": _combine,
    "qcompile.gate_logistic": _gate_logistic,
    "qcompile.gate_tanh": _gate_tanh,
    "qcompile.top_positions": _top_positions,
    "qcompile.suppress": _suppress,
    "qcompile.box_center": _in_float64(lambda x, scale, size, center: x / scale * size + center),
    "qcompile.box_half_size": _in_float64(lambda x, scale, size: np.exp(x / scale) / 2 * size),
    "qcompile.lookup": lambda q, table: table[q.astype(np.uint8)],
}
