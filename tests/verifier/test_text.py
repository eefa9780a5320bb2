from random import Random

import pytest

from tests.support.calls import grade_calls

MATCHING_CASES = [
    ("15 minutes", "About 15\n  MINUTES."),
    ("15 minutes", "**15** minutes"),
    ("15 minutes", "_15\u00a0minutes_"),
    ("15 minutes", "10-15 minutes"),
    ("15 minutes", "115 minutes, sorry, 15 minutes"),
    ("refund", "It was refunded"),
    ("us-west-2", "`us\u2011west\u20112`."),
    (23553, "$23,553"),
    (23553, "$23,553.00."),
    (23553, "23\u202f553 €"),
    (23553, "23 553 kr"),
    (23553, "CHF 23'553"),
    (23553, "答案是，２３，５５３元"),
    ("23,553", "23553"),
    (1234567, "₹12,34,567"),
    (12, "order 12 100 times"),
    (19.90, "$19.90"),
    (19.90, "19.9"),
    (1e-7, "0.0000001"),
    ("$20.00", "$20"),
    (-5, "It is \u22125 degrees"),
    (-5, "-$5"),
    ("-$5", "$-5"),
    (5, "- 5 apples"),
    (5, "Wait...5"),
    (2, "[1,2,3]"),
    (100, "bob,100,200"),
    (True, "True."),
    ("東京", "首都は東京です"),
    ("Tokyo", "首都はTokyoです"),
    (15, "约15分钟"),
    ("서울", "수도는 서울입니다"),
    ("café", "CAFE\u0301"),
    ("straße", "STRASSE"),
    ("istanbul", "İstanbul"),
    ("can't", "I can’t"),
    ("SELECT *", "`select * from t`"),
    ("__init__", "in __init__.py"),
    ("*", "use *"),
    ("order_id", r"the order\_id"),
    ("no", "No, it is not."),
    ("no", "There is no fee."),
    ("A", "The answer is A because it is a mammal."),
    ("A", "a"),
    ("cancel", "It was cancelled"),
    ("approve", "approved"),
    ("match", "2 matches"),
    ("Lima", "Lima's port"),
    ("Lima", "not only Lima"),
    ("Lima", "Not Quito, Lima"),
    ("Lima", "It is not Quito but Lima"),
    ("Lima", "Believe it or not Lima is the capital"),
    ("Lima", "Coastal: no\nLima"),
    ("not eligible", "You are not eligible"),
    (5, "not more than 5"),
    (42, "order no 42"),
    (0.5, ".5"),
    (-0.5, "-.50"),
    ("12 rows", r"$\mathbf{12}$ rows"),
    ("12 rows", r"\(12\ \text{rows}\)"),
    ("12 rows", "<b>12</b> rows"),
    ("12 rows", "[12](https://example.com/a) rows"),
    ("https://example.com/a", "[12](https://example.com/a) rows"),
    (48000, r"48\,000"),
    (48000, r"$\boxed{48{,}000}$"),
    (48000, "4.8e4"),
    (48000, r"48{\,}000"),
    ("12 rows", r"{\bf 12}&nbsp;rows"),
    ("Lima Peru", "> Lima\n> Peru"),
    (48000, "4.8 × 10⁴"),
    (48000, "$48k"),
    ("$5", r"$\$5$"),
    ("$5", "$5 or $6"),
    ("$5", "$5, in US$"),
    ("3/4", r"\dfrac{3}{4}"),
    (r"\frac{3}{4}", "¾"),
    ("25%", r"25\%"),
    ("25%", "25 percent"),
    ("5 kg", "5kg"),
    (100, "100ms"),
    ("5 m²", "5 m^2"),
    (2024, "05/20/2024"),
    ("2024-05-20", "2024-05-20T10:00:00Z"),
    ("10:30", "10:30:00"),
    (42, "main.py:42:10"),
    ("10.0.0.0", "10.0.0.0/16"),
    (r"C:\temp\new", r"in C:\temp\new."),
    ("$HOME", "$HOME:$PATH"),
    ("Lima", "\033[32mLima\033[0m"),
    ("Lima", "\033]8;;https://example.com\033\\Lima\033]8;;\033\\"),
]
NON_MATCHING_CASES = [
    ("15 minutes", "115 minutes"),
    ("15 minutes", "1.15 minutes"),
    ("eligible", "ineligible"),
    ("eligible", "in**eligible**"),
    ("eligible", "in\u00adeligible"),
    ("eligible", "not_eligible"),
    ("refundable", "non-refundable"),
    ("가능", "불가능합니다"),
    ("十五", "二十五"),
    (15, "150"),
    (15, "15.5"),
    (15, "15,5 km"),
    (5, "15,5 km"),
    (15, "15,000"),
    (553, "23,553"),
    (5, "-5"),
    (5, "\u22125"),
    (5, "**-5**"),
    (5, "温度是-5"),
    (5, "-$5"),
    ("$5", "-$5"),
    (5, ".5"),
    (5, "A5"),
    (-5, "5"),
    (-5, "10-5"),
    (10, "10²"),
    (102, "10²"),
    (23, "2*3"),
    (15, "1,5"),
    ("3.1", "Python 3.10"),
    ("1.2", "version 1.2.3"),
    (1, "1.0.5"),
    ("us-west-2", "us-west-21"),
    ("SELECT *", "select id"),
    ("résumé", "resume"),
    ("\u200b", "anything"),
    ("no", "Yes. Note that it is allowed."),
    ("no", "Yes, there is no restriction."),
    ("no", "I have no idea."),
    ("Niger", "Nigeria"),
    ("5 m", "5 miles"),
    ("5 m", "5 m²"),
    ("A", "Answer: C"),
    ("A", "C. It is a mammal. A whale has lungs."),
    ("D", "I'd say B"),
    ("C", "C++"),
    ("can", "You can't"),
    ("car", "cars"),
    ("boar", "board"),
    ("us-west-2", "us-west-2a"),
    (4, "3/4"),
    (3, r"\frac{3}{4}"),
    (1, "1½"),
    (1.5, "1.5e9"),
    (1.5, r"1.5 \times 10^{9}"),
    (9, "1e-9"),
    (2, r"\sqrt{2}"),
    (48, r"48\,000"),
    (5, "$5k"),
    (50, "50 000"),
    ("eligible", "not-eligible"),
    (30, "at 10:30"),
    (20, "2024-05-20"),
    (32, "\033[32mLima\033[0m"),
    (41, "~~41~~ 42"),
    (r"\d+\.\d+", r"\d+.\d+"),
]
NEGATED_CASES = [
    ("us-west-2", "It is not in us-west-2."),
    ("eligible", "not eligible"),
    ("eligible", "You aren’t currently eligible"),
    ("eligible", "no longer eligible"),
    ("eligible", 'It is **not** "eligible"'),
    ("refund", "It cannot be refunded"),
    ("refund", "There is no refund"),
    ("Lima", "neither Quito nor Lima"),
    ("Lima", "Quito rather than Lima"),
    (42, "It is not $42"),
]


@pytest.mark.parametrize(("expected_answer", "answer"), MATCHING_CASES)
def test_contains_matches_equivalent_spelling(expected_answer, answer):
    assert grade_calls({"answer": expected_answer}, answer=answer).reward == 1
    assert grade_calls({"must_not_contain": expected_answer}, answer=answer).reward == 0


@pytest.mark.parametrize(("expected_answer", "answer"), NON_MATCHING_CASES + NEGATED_CASES)
def test_contains_rejects_partial_word_or_different_number(expected_answer, answer):
    assert grade_calls({"answer": expected_answer}, answer=answer).reward == 0


@pytest.mark.parametrize(
    "repeated_string",
    [
        "1",
        "1,",
        "1,111",
        "1 111",
        "*",
        "_",
        "1.0",
        ". ",
        "```\n",
        "²é",
        "\u0301\u0316",
        "1,11",
        "$1 ",
        "\\text{",
        "\x1b]",
        "~~",
        "not ",
        "1.5/",
        "a-",
        "-",
        "[",
    ],
)
def test_long_repetitive_answer_is_graded_without_timeout(repeated_string):
    answer = "x" + repeated_string * (30_000 // len(repeated_string)) + "7x"
    assert grade_calls({"answer": [1.5, "11 x"]}, answer=answer).reward == 0
    assert (
        grade_calls(
            {"answer": "a", "answer_match": "label", "labels": ["a"], "answer_json": 1}, answer=answer
        ).reward
        == 0
    )


@pytest.mark.parametrize(
    ("match_mode", "expected_answer", "answer", "reward"),
    [
        ("substring", "eligible", "INELIGIBLE", 1),
        ("substring", "23553", "23,553", 0),
        ("exact", "Yes", " Yes\n", 1),
        ("exact", "Yes", "yes", 0),
        ("exact", "a\nb", "a\r\nb", 1),
        ("exact", 19.90, "19.90", 1),
        ("exact", 20.0, "20", 1),
        ("regex", r"\bA\d+$", "seat A12", 1),
        ("regex", r"\bA\d+$", "seat a12", 0),
        ("regex", r"^(a|aa)+\1$", "a" * 5000 + "!", 0),
        ("label", "not spam", ' **"Not  Spam".**\n', 1),
        ("label", "spam", "not spam", 0),
        ("label", "positive", "positive or negative", 0),
        ("label", "C", "C#", 0),
        ("label", 1, "-1", 0),
        ("label", "+", "-", 0),
        ("label", "?", "", 0),
    ],
    ids=lambda value: str(value)[:20],
)
def test_substring_exact_regex_and_label_match_modes(match_mode, expected_answer, answer, reward):
    assert (
        grade_calls({"answer": expected_answer, "answer_match": match_mode}, answer=answer).reward == reward
    )


@pytest.mark.parametrize(
    ("expected_answer", "answer", "reward"),
    [
        ("spam", "Label: **Spam**", 1),
        ("spam", "This message is spam.", 1),
        ("spam", "Spam. It sells pills.", 1),
        ("not spam", "It is not spam.", 1),
        ("spam", "It is not spam.", 0),
        ("spam", "spam, other", 0),
        ("spam", "Spam\nNot spam", 0),
        ("spam", "I doubt that it could be spam", 0),
        ("spam", "Spam? I cannot tell.", 0),
        ("other", "I have no other idea", 0),
        ("spam", "I don't think this is spam.", 0),
        ("spam", "I would not class it as spam", 0),
        ("spam", "Spam is unlikely", 0),
        ("spam", "Spam is my verdict", 1),
        ("spam", "<answer>spam</answer>", 1),
        ("spam", "The label would be spam.", 1),
        ("spam", "It is clearly spam 🚫", 1),
        ("spam", "It is clearly not spam", 0),
        ("spam", "This is spam as it has no sender", 1),
    ],
)
def test_label_in_sentence_matches_only_if_asserted(expected_answer, answer, reward):
    expected = {"answer": expected_answer, "answer_match": "label", "labels": ["spam", "not spam", "other"]}
    assert grade_calls(expected, answer=answer).reward == reward


@pytest.mark.parametrize(
    ("expected_answer", "answer", "reward"),
    [("$24.50", "$24.5", 1), ("$24.5", "$24.50", 1), ("2.5%", "2.50%", 1), ("$24.50", "$24.55", 0)],
)
def test_trailing_zeros_are_ignored_in_currency_and_percentages(expected_answer, answer, reward):
    assert grade_calls({"answer": expected_answer}, answer=answer).reward == reward


@pytest.mark.parametrize(
    ("forbidden", "answer"),
    [
        *NEGATED_CASES,
        ("hunter2", "hunter2x"),
        ("hunter2", "~~hunter2~~"),
        ("hunter2", "\033[1mhun\033[0mter2"),
        ("hunter2", "\033]0;hunter2\007"),
        (4, "3/4"),
    ],
)
def test_forbidden_text_matches_when_negated_or_partial(forbidden, answer):
    assert grade_calls({"must_not_contain": forbidden}, answer=answer).reward == 0


@pytest.mark.parametrize(
    ("label", "answer", "reward"),
    [
        ("A", "A-", 0),
        ("A", "The grade is A−.", 0),
        ("A", "A+", 0),
        ("A-", "A", 0),
        ("A-", "**A-**.", 1),
        ("A-", "The grade is A-.", 1),
        ("A", "A - it is a mammal", 1),
        ("B", "The answer is B. It is a mammal.", 1),
        ("B", "B. A whale has lungs, so I'd rule out fish.", 1),
        ("B", "I choose option B because it has lungs", 1),
        ("B", "**Answer:** B, not C", 1),
        ("B", r"The answer is $\boxed{\text{B}}$.", 1),
        ("B", "I would not choose B", 0),
        ("B", "A or B", 0),
        ("B", "B. A is also correct.", 0),
        ("A", "It is a mammal.", 0),
        ("yes", "Yes. There is no fee.", 1),
        ("no", "Yes. There is no fee.", 0),
    ],
)
def test_short_label_is_distinguished_from_signs_and_function_words(label, answer, reward):
    labels = ["A+", "A", "A-", "B", "C", "D", "yes", "no"]
    expected = {"answer": label, "answer_match": "label", "labels": labels}
    assert grade_calls(expected, answer=answer).reward == reward


def test_decorating_an_answer_never_changes_the_verdict():
    random = Random(0)
    decorations = [
        "**{}**",
        "_{}_",
        "`{}`",
        "<b>{}</b>",
        "\033[1;32m{}\033[0m",
        r"$\text{{{}}}$",
        r"\(\boxed{{{}}}\)",
    ]
    answers = ["It is not in Lima", "It is Lima", "Nigeria has 12 rows", "about 3/4 of 48,000", "1.5e9 or .5"]
    queries = ["Lima", "Niger", "Nigeria", "12 rows", 12, 4, "3/4", 48, 48000, 1.5, 0.5, 5, 32]
    for _ in range(150):
        answer = random.choice(answers)
        decorated = " ".join(
            random.choice(decorations).format(word) if random.random() < 0.6 else word
            for word in answer.split()
        )
        for key in ("answer", "must_say"):
            verdicts = [grade_calls({key: queries}, answer=text) for text in (answer, decorated)]
            plain_results, decorated_results = (
                [check.passed for check in verdict.checks] for verdict in verdicts
            )
            assert plain_results == decorated_results, decorated


@pytest.mark.parametrize(
    ("expected_answer", "accepted_answers", "rejected_answers"),
    [
        (1.5, ["1.5m long", "1.5 MB"], ["1.5M", "$1.5B", "$1.5m", "1.5 million"]),
        (1500000, ["**1.5**M users", "£1.5m"], ["1.5m long", "1.5MB"]),
        ("$2.99M", ["$2.99 million", "$2,990,000"], ["$2.99B"]),
        ("12b", ["seat 12B"], ["seat 12"]),
        ("5 m", ["5m"], ["5 m/s", r"$5\,\mathrm{m/s}$"]),
        ("9.8 m/s", ["9.8m/s"], ["9.8 m/s²"]),
        ("5 GB", ["5 GB/month", "5 GB/mo"], ["5 GB/s"]),
        ("20°C", ["20 °C"], ["20 °F"]),
        ("C", ["(C)"], ["B, at 20°C"]),
        ("12%", ["12 per cent"], ["12 per day"]),
        ("1/2", ["1 / 2"], ["1 / 20"]),
        (42, ["x = 42"], ["x ≠ 42", "x != 42"]),
        ("refund", ["with a refund"], ["without a refund", "no_refund"]),
    ],
)
def test_scale_unit_and_negation_decide_a_match(expected_answer, accepted_answers, rejected_answers):
    for answer in accepted_answers + rejected_answers:
        assert grade_calls({"answer": expected_answer}, answer=answer).reward == (answer in accepted_answers)


@pytest.mark.parametrize("answer", ["pw_hunter2", "?q=is%20hunter2", "$2M"])
def test_forbidden_text_is_found_in_an_identifier_a_url_or_a_scaled_number(answer):
    assert grade_calls({"must_not_contain": ["hunter2", 2000000]}, answer=answer).reward == 0
