"""What a sum of bare numbers may come to when only its result has a unit."""

from fractions import Fraction

# Each family's units, by their names, with their sizes.
_FAMILIES = (
    {"mg milligram": 0.001, "gram": 1, "oz ounce": 28.35, "lb pound": 453.6}
    | {"kg kilogram": 1000, "ton tonne": 1e6, "short-ton": 907_185},
    {"mm millimetre millimeter": 0.001, "cm centimetre centimeter": 0.01, "inch inche": 0.0254}
    | {"ft foot feet": 0.3048, "yd yard": 0.9144, "metre meter": 1}
    | {"km kilometre kilometer": 1000, "mi mile": 1609.3},
    {"ml millilitre milliliter": 0.001, "cl": 0.01, "litre liter": 1, "gallon": 3.785, "m³": 1000},
    {"millisecond": 0.001, "sec second": 1, "min minute": 60, "hr hour": 3600, "day": 86_400}
    | {"week": 604_800, "month": 2_629_800, "year": 31_557_600, "decade": 315_576_000},
    {"cent pence": 0.01, "dollar euro pound": 1, "thousands": 1000, "millions": 1e6},
    {"° degree": 1, "radian": 57.296},
)


def is_convertible(unit: str) -> bool:
    return bool(_factors(unit))


def conversions(value: Fraction, unit: str) -> list[Fraction]:
    """`value` in `unit`, for each unit that it may have been in."""
    values = [value * factor for factor in _factors(unit)]
    if unit.removesuffix("s") in ("°", "degree"):  # a full turn, or a temperature
        values += [value % 360, value * 9 / 5 + 32, (value - 32) * 5 / 9]
    return values


def _factors(unit: str) -> list[Fraction]:
    return [
        Fraction(str(other)) / Fraction(str(size))
        for family in _FAMILIES
        for names, size in family.items()
        if unit.removesuffix("s") in names.split()
        for other in family.values()
        if other != size
    ]
