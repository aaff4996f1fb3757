"""The accuracy rule: against float64, err at most twice as much as plain attention.

Plain attention keeps scores and sums in float32, and rounds the operands of each matmul and the
results to the dtype. The rule is applied to each array's root-mean-square error. A few wrong
elements would hide in that, so the largest error is held to four times plain attention's largest.
"""

import ml_dtypes
import numpy as np

from tests.support import oracle

FEW_ELEMENTS = 64


def assert_accurate(results, call, tensor_float=False, per_row=False):
    """Each of `results` has a leading axis of repeats of the call, which must all be right.

    `tensor_float` lets float32 matmuls be TF32. `per_row` measures errors against each row's size.
    """
    exact, plain = answers(call, tensor_float)
    failures = []
    for name, result in results.items():
        expected, first = exact.arrays[name], result[0].tobytes()
        distinct = [0, *(i for i, repeat in enumerate(result) if repeat.tobytes() != first)]
        result = result[distinct]
        yardstick = _distance(plain.arrays[name].astype(result.dtype), expected)
        if name in exact.terms and expected.size < FEW_ELEMENTS:
            yardstick = np.maximum(yardstick, _likely_error(name, exact, plain, result.dtype))
        error = np.maximum(_distance(result, expected) - _resolution(name, expected, call), 0)
        if per_row and name != "residual":
            size = np.maximum(abs(expected).max(-1, keepdims=True), np.finfo(float).tiny)
            error, yardstick = error / size, yardstick / size
        assert np.isfinite(yardstick).all(), f"{name} overflows in plain attention too"
        title = f"{name}{list(expected.shape)}, {len(distinct)} distinct repeats"
        failures += _failures(title, result, expected, error, yardstick)
    if failures:
        raise AssertionError("\n".join([str(call), *failures]))


def answers(call, tensor_float=False):
    """The float64 answer and plain attention's."""
    arguments = (call.query, call.key, call.value, call.d_output, call.d_residual)
    options = call.options | {"keep": call.dropout_pattern()}
    exact = oracle.attention(*arguments, options)
    if call.dtype == np.float64:
        return exact, exact

    def rounded(array):
        if call.dtype == np.float32 and tensor_float:
            return ((array.view(np.uint32) + 0x1000) & 0xFFFFE000).view(np.float32)
        return array.astype(call.dtype).astype(np.float32)

    return exact, oracle.attention(*arguments, options, np.float32, rounded)


def _failures(title, result, expected, error, yardstick):
    if not error.size:
        return []
    rms, rms_bound, largest_bound = _rms(error), 2 * _rms(yardstick), 4 * yardstick.max()
    if rms <= rms_bound and error.max() <= largest_bound:
        return []
    worst = tuple(map(int, np.unravel_index(error.argmax(), error.shape)))
    return [
        f"{title}: rms error {rms:.3g} (bound {rms_bound:.3g}), largest {error.max():.3g} "
        f"(bound {largest_bound:.3g}) at {worst[1:]}: "
        f"got {float(result[worst]):.6g}, expected {expected[worst[1:]]:.6g}; "
        f"{(error > largest_bound).sum()} of {error.size} elements exceed the bound, "
        f"{np.isinf(error).sum()} of them NaN or infinite"
    ]


def _distance(result, expected):
    """Equal infinities are 0 apart, and NaN is infinitely far from everything."""
    result = result.astype(np.float64)
    with np.errstate(invalid="ignore"):
        distance = np.where(result == expected, 0, abs(result - expected))
    return np.where(np.isnan(distance), np.inf, distance)


def _likely_error(name, exact, plain, dtype):
    """One sum can be right by luck, so take three standard deviations from its terms' errors."""
    expected = exact.arrays[name]
    variance = oracle.total(name, (plain.terms[name] - exact.terms[name]) ** 2, expected.shape)
    return 3 * np.sqrt(variance) + abs(expected) * float(ml_dtypes.finfo(dtype).eps) / 2


def _resolution(name, expected, call):
    """What is not counted as error: the last bits of the accumulator, where `exp`s differ."""
    # In float64 the oracle is no better than what it checks.
    ulps = 1e-12 if call.dtype == np.float64 else 4 * float(np.finfo(np.float32).eps)
    size = abs(np.where(np.isfinite(expected), expected, 0))
    if name == "residual":
        # An error here scales the weights, so it may be half of what rounding them costs.
        return ulps * (size + 1) + float(ml_dtypes.finfo(call.dtype).eps) / 4
    return ulps * (size + _rms(size, axis=-1 if size.ndim else None))


def _rms(array, axis=None):
    return np.sqrt(np.square(array).mean(axis, keepdims=axis is not None))
