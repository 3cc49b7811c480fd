"""Whether line items lead to the total."""

from collections.abc import Mapping, Sequence
from itertools import combinations, permutations, product

from vlm_demo.tasks.extract.document import Document
from vlm_demo.tasks.extract.fields import Field
from vlm_demo.tasks.extract.habits import Detail, judged
from vlm_demo.tasks.extract.labels import ALIKE
from vlm_demo.tasks.extract.spans import is_amount
from vlm_demo.tasks.extract.tables import ROUNDING

_MOST_STEPS = 3  # with more, some would fit by chance


def checked(details: Mapping[str, Detail], document: Document, table: Field) -> dict[str, Detail]:
    """The table and the total, each with a doubt if the one does not lead to the other.

    The total is the largest amount that was asked for, or else any that is printed below the
    items. Others there, such as tax and discounts, may come between.
    """
    fields, grids = document.fields, document.grids
    name, below = table.name, grids[-1].amounts_below if grids else []
    amounts = _amounts(details, fields)
    total = max(amounts, key=lambda each: abs(amounts[each]), default="")
    rows = [_amounts(row, table.columns) for row in details[name]["rows"]]
    sums = [sum(row.get(column.name, 0) for row in rows) for column in table.columns]
    if not any(sums):
        return {}
    reached = max(sums, key=abs)
    if total and abs(amounts[total]) < abs(reached) / 2:  # a tax or a fee, unless named a total
        named = next(each for each in fields if each.name == total)
        total *= document.likeness(named, ["total", "total amount", "amount"]) >= ALIKE
    goals = [amounts[total]] if total else below
    for count, price in permutations(table.columns, 2):  # where no column has the rows' amounts
        if count.type == "number" and sum(map(bool, sums[: len(table.columns)])) == 1:
            pairs = zip(details[name]["rows"], rows, strict=True)
            sums.append(sum((a[count.name]["value"] or 0) * b.get(price.name, 0) for a, b in pairs))
    others = below or [*amounts.values()][: 2 * _MOST_STEPS]
    between = [step for step in others if step not in goals]  # two taxes may be equal
    signed = [sign * step for step in between for sign in (1, -1)]
    steps = (sum(some) for n in range(_MOST_STEPS + 1) for some in combinations(signed, n))
    if any(abs(a + b - c) < ROUNDING for a, b, c in product(filter(None, sums), steps, goals)):
        return {name: details[name] | {"adds_up": True}}
    goal = f"{total}, {amounts[total]:.2f}" if total else "any amount below them"
    doubt = f"The rows of {name} add up to {reached:.2f}, which does not lead to {goal}."
    doubted = {name: details[name] | {"adds_up": False}, total: details.get(total, {})}
    return {key: judged(each, [*each["reasons"], doubt]) for key, each in doubted.items() if key}


def _amounts(details: Mapping[str, Detail], fields: Sequence[Field]) -> dict[str, float]:
    figures = (f for f in fields if type(details[f.name]["value"]) in (int, float))
    money = (f for f in figures if f.type == "money" or is_amount(details[f.name]["text"]))
    return {f.name: details[f.name]["value"] for f in money}
