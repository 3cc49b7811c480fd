"""How far scores may differ by rounding alone, for both `parity` and `check`."""

# The largest gap allowed in a log-probability, in nats; the two kinds of noise add up.
# docs/performance.md has the gaps seen on real weights. The figure for int4 is an estimate.
_ROUNDING = {"float32": 0.001, "float16": 0.2, "bfloat16": 1.5}
_QUANTISING = {"none": 0.0, "int8": 1.5, "int4": 4.0}


def default_tolerance(dtype: str, quantize: str) -> float:
    return _ROUNDING[dtype] + _QUANTISING[quantize]
