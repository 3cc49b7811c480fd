import pytest

from vlm_demo.tasks.reason.arithmetic import check_arithmetic, corrected

WRONG = {
    "12 + 30 = 52": "12 + 30 is 42, not 52.",
    "Total: 120 + 185 = 315.": "120 + 185 is 305, not 315.",
    "310 - 120 = 180 rentals": "310 - 120 is 190, not 180.",
    "The difference is 310-120=180, so June wins.": "310-120 is 190, not 180.",
    "In 2019, 120 + 185 = 315 in total": "120 + 185 is 305, not 315.",
    "The value for 2019 is 120 + 185 = 315": "120 + 185 is 305, not 315.",
    "The sum of 120 + 185 = 315": "120 + 185 is 305, not 315.",
    "March + April = 120 + 185 = 315": "120 + 185 is 305, not 315.",
    "Adding the two months 120 + 185 = 315": "120 + 185 is 305, not 315.",
    "Sales decreased 310 - 120 = 180": "310 - 120 is 190, not 180.",
    "June exceeds March by 310 - 120 = 180 bikes a month": "310 - 120 is 190, not 180.",
    "120 (March) + 185 (April) = 315": "120 (March) + 185 (April) is 305, not 315.",
    "March (120) + June (310) = 450": "120 + 310 is 430, not 450.",
    "The red bar (12%) + the blue bar (30%) = 52%": "12% + 30% is 42%, not 52%.",
    "March (120) + June (310) + July (5) = 450": "120 + 310 + 5 is 435, not 450.",
    "120 + 310 = 930 dollars": "120 + 310 is 430, not 930.",
    "4 × 15 = 600 minutes": "4 × 15 is 60, not 600.",
    "450 = 120 + 310": "120 + 310 is 430, not 450.",
    "Both (12 + 30 = 52) count": "12 + 30 is 42, not 52.",
    "2) 12 + 30 = **52**": "12 + 30 is 42, not 52.",
    "- 12 + 30 = 52": "12 + 30 is 42, not 52.",
    "Values:\n- March: 120\n- Sum: 12 + 30 = 52\n- Done": "12 + 30 is 42, not 52.",
    "12 + 30\n= 52": "12 + 30 is 42, not 52.",
    "12 + 30 = 52!": "12 + 30 is 42, not 52.",
    "5 - 8 = 3": "5 - 8 is -3, not 3.",
    "-5 * -3 = -15": "-5 * -3 is 15, not -15.",
    "In all, 120 + 185 = -305": "120 + 185 is 305, not -305.",
    "120 + 185 = 65": "120 + 185 is 305, not 65.",
    "9 - 4 = 6": "9 - 4 is 5, not 6.",
    "8/2 = 5": "8/2 is 4, not 5.",
    "10 / 3 = 3.4": "10 / 3 is 3.33, not 3.4.",
    "1/2 + 1/4 = 2/6": "1/2 + 1/4 is 0.75, not 2/6.",
    "120 + 185 = 100 bikes": "120 + 185 is 305, not 100.",
    "2000 + 1900 = 4900": "2000 + 1900 is 3900, not 4900.",
    "2020 - 2015 = 7 years": "2020 - 2015 is 5, not 7.",
    "The total is 450 = 120 + 310": "120 + 310 is 430, not 450.",
    "总和是120 + 185 = 315辆。": "120 + 185 is 305, not 315.",
    r"$6 \times 7 = 48$": "6 × 7 is 42, not 48.",
    "2 + 3 = 5, 4 + 4 = 9": "4 + 4 is 8, not 9.",
    "2 + 3 × 4 = 20": "2 + 3 × 4 is 14, not 20.",
    "(12 + 30) / 2 = 22": "(12 + 30) / 2 is 21, not 22.",
    "12 plus 30 equals 52": "12 + 30 is 42, not 52.",
    "84 divided by 2 is 41.": "84 ÷ 2 is 42, not 41.",
    "15% of 80 = 14": "15% of 80 is 12, not 14.",
    "45% - 30% = 25%": "45% - 30% is 15%, not 25%.",
    "30/120 = 35%": "30/120 is 25%, not 35%.",
    "30/120 × 100 = 35%": "30/120 × 100 is 25%, not 35%.",
    "80 + 10% = 98": "80 + 10% is 88, not 98.",
    "$1,200.50 + $300 = $1,600.50": "$1,200.50 + $300 is $1,500.50, not $1,600.50.",
    "1.200,50 € + 3,25 € = 1.204,75 €": "1.200,50 € + 3,25 € is 1.203,75, not 1.204,75.",
    "CHF 1'200.50 + CHF 300 = CHF 1'600.50": (
        "CHF 1'200.50 + CHF 300 is CHF 1'500.50, not CHF 1'600.50."
    ),
    "1 200,5 + 300 = 1 600,5": "1 200,5 + 300 is 1 500,5, not 1 600,5.",
    "The difference between 9,5 and 12,5 is 4": "12,5 − 9,5 is 3, not 4.",
    "12 kg + 30 kg = 52 kg": "12 kg + 30 kg is 42, not 52.",
    "€1.200 + €300 = €1.600": "€1.200 + €300 is €1.500, not €1.600.",
    "It is about bikes: *120 + 185 = 315* a month": "120 + 185 is 305, not 315.",
    "100 / 3 ≈ 43": "100 / 3 is 33.33, not 43.",
    "2 + 3 = 5 × 2 = 11": "5 × 2 is 10, not 11.",
    "(12 + 30) / 2 = 52 / 2 = 26": "(12 + 30) / 2 is 21, not 52 / 2.",
    r"\(6 \times 7 = 48\)": "6 × 7 is 42, not 48.",
    r"\[ \frac{84}{2} = \boxed{41} \]": "(84/2) is 42, not 41.",
    "$12 million + $30 million = $52 million": (
        "$12 million + $30 million is $42 million, not $52 million."
    ),
    "12k + 30k = 52k": "12k + 30k is 42k, not 52k.",
    "$1.2B + $3.0B = $5.2B": "$1.2B + $3.0B is $4.2B, not $5.2B.",
    "3 × 4.50 = 14.50 dollars": "3 × 4.50 is 13.50, not 14.50.",
    "12 + 30 = 52 kg": "12 + 30 is 42, not 52.",
    "an increase of 45 - 30 = 25": "45 - 30 is 15, not 25.",
    "a cost of 3 × 4 = 14": "3 × 4 is 12, not 14.",
    "Round 1: 12 + 30 = 43": "12 + 30 is 42, not 43.",
    "The sum of 12 and 30 is 52.": "12 + 30 is 42, not 52.",
    "The difference between 45 and 30 is 25": "45 − 30 is 15, not 25.",
    "So the difference between 30 and 45 is 25.": "45 − 30 is 15, not 25.",
    "(120 - 150) / 150 = 30% decrease": "(120 - 150) / 150 is -20%, not 30%.",
}
RIGHT = r"""
15% of 80 = 12 | 45% - 30% = 15% | 45% - 30% = 15 points | 30/120 = 25% | 30/120 × 100 = 25%
30/120 × 100% = 25% | 80 + 10% = 88 | 80 - 25% = 60 | 1/4 of 80 = 20 | 30/120 = 25 percent
1,234.5 + 1 = 1,235.5 | 1.200 + 300 = 1.500 | 1,5 + 2,5 = 4 | 1,20,000 + 1 = 1,20,001
2 + 3 = 5 × 2 = 10 | 1 + 4 = 2 + 3 = 5 | 1/3 + 1/3 = 0.33 + 0.33 | 30/120 = 0.25 × 100 = 25%
2/3 = 0.67 | 2/3 = 0.66 | 2/3 = 0.666... | 2/3 = 66.7% | 10,000 / 3 = 3,300 | 10 / 3 = 4 buses
120 + 185 ≈ 300 | 120 + 185 = about 300 | Roughly, 120 + 185 = 300 | 0.1 + 0.2 = 0.3
- 12 + 30 = 18 | 5 − 8 = −3 | $5 - $8 = -$3 | 10 + 20 + 30 / 3 = 20 | 3 × $4.50 = $13.50
The gap is 120 - 310 = 190 | 150 - 120 = 25% | \frac{12 + 30}{2} = 21 | 1{,}200 + 1 = 1{,}201
(120 - 150) / 150 = 20% decrease | Percentage decrease = (120 - 150) / 150 × 100 = 20%
120 - 150 = 30 fewer bikes | $200 - $350 = $150 loss | $200 - $350 = ($150) | 12k + 30k = 42k
Percentage = 30 / 120 = 25 | 150 / 120 = 25% increase | Percent change = 150 - 120 / 120 = 25%
Slope = 8 - 2 / 4 - 1 = 2 | 150 - 120 / 120 × 100 = 25% | 2020 - 2015 = 6 years | 350 + 20 = 10°
2015 - 2020 = 5 years | 60 + 40 = 45.4 kg | 50 + 75 = 1.25 dollars | 45 + 45 = 1 hour and 30 minutes
The sum of 12, 30 and 8 is 50 | Half the sum of 12 and 30 is 21 | €10 + €10 = 22 dollars
The difference between 2019 and 2020 is 45 | 2019 + 2020 = 4500 | 2k × 3k = 6000k
100 + (30) = 70 | 100 + (30) = 130 | 1 200 + 300 = 1 500 | In week 3 120 + 185 = 305
1000 / 7 = 140 | Step 2 - 120 + 185 = 305 | In 2019 - 45 + 30 = 75 | 0.25 + 0.5 = 0.8
"""
NOT_ARITHMETIC = r"""
2019-2020 = 45 | 2019 - 2020 = 45 | 2019/20 = 45 | 2019 + 2020 = 305 | 2020 – 2019 = 45
2020-01-05 = 7 | 12/05/2020 = 45 | 3/15 = 120 | 10:30 + 45 = 11:15 | 9:00 - 5:00 = 8
10 + 5 = 3 pm | They won 3 - 1 = 3 points | 3-1 = 3 | 1.2.3 + 1 = 1.2.4 | v2 + 1 = 4
18-24 = 45 | 18 - 24 = 45% | 18 – 24 = 45 | 20 + 22 = 40-45 | 20 + 22 = 40 to 45 | 1920x1080 = 2
1920 × 1080 = 2 megapixels | 1920 × 1080 = 16:9 | 2x + 3 = 11 | x + 2 + 3 = 10 | 3 x - 4 = 11
10 + 4 = 2y | 10 + 4 = 2(y + 1) | 2^3 + 1 = 9 | 2**3 + 1 = 9 | 3² + 4 = 13 | 3 + 6 = 3²
√9 + 7 = 10 | sqrt(9 + 16) = 5 | log 10 + 1 = 2 | 3 squared + 4 = 13 | 5! + 1 = 121 | 60 + 60 = 5!
1 kg + 500 g = 1.5 kg | 500 + 700 = 1.2 kg | 30 + 30 = 1 hour | 2 weeks × 3 = 42 days
1.2 million + 300,000 = 1.5 million | 1200 + 800 = 2 thousand | 1200 + 800 = 2k | $5 + €5 = $11
17 / 5 = 3 remainder 2 | 17 / 5 = 3 R2 | 30/120 = 1 in 4 | 7 + 8 = 3 (mod 12) | 1 1/2 + 1 = 2.5
March 120 + April 185 + 10 = 315 | 5 ft 3 + 2 = 65 | Half of 10 + 20 = 15
The average of 10 + 20 = 15 | Q1 + Q2 = 45 | Rows 1 + 2 = 45 | 12 + 30 != 52 | 12 + 30 >= 40
12 + 30 is 10 less than 52 | 12 + 30 is 10 short | 5 / 0 = 0 | 3 of 12 = 25% | 10 : 2 + 3 = 8
15% off 80 + 5 = 73 | 1 + 2 + ... + 9 + 10 = 55 | 2(3 + 4) = 14 | 12 + 30 = 50 - x | 12 + 30 = ?
120 in March and 185 + 10 = 195 | 2 hours 30 minutes + 45 minutes = 195 minutes | 4 + 4 = 2 cubed
6 ÷ 2/3 = 9 | 10% + 80 = 88 | 10 + 4 = 2 a | 2019 = 120 + 310 | The total of row 12 = 120 + 310
Half of March (120) + June (310) = 370 | 7 + sqrt (9) = 10 | Profit was (30) + 100 = 70
"""


def cases(table):
    return [case for row in table.strip().splitlines() for case in row.split(" | ")]


@pytest.mark.parametrize(("text", "problem"), WRONG.items())
def test_a_wrong_result_is_flagged_with_the_right_one(text, problem):
    assert check_arithmetic(text) == [problem]


@pytest.mark.parametrize("text", cases(RIGHT))
def test_a_result_that_is_right_on_a_fair_reading_passes(text):
    assert check_arithmetic(text) == []


@pytest.mark.parametrize("text", cases(NOT_ARITHMETIC))
def test_what_is_not_plain_arithmetic_is_left_alone(text):
    assert check_arithmetic(text) == []


@pytest.mark.parametrize("text", ["100 +\n20 + 30 = 150", "100\n- 20 - 30 = 50", "9\n+ 1 + 1 = 11"])
def test_the_last_line_of_a_longer_sum_is_left_alone(text):
    assert check_arithmetic(text) == []


def test_a_correction_changes_the_result_and_its_repeats_alone():
    text = "May is 52. June is 12 + 30 = 52, so 52 in 1952."
    assert corrected(text) == "May is 52. June is 12 + 30 = 42, so 42 in 1952."


def test_each_mistake_is_reported_once_and_in_order():
    assert check_arithmetic("2 + 2 = 5. Then 3 × 3 = 6 and 2 + 2 = 5.") == [
        "2 + 2 is 4, not 5.",
        "3 × 3 is 9, not 6.",
    ]
