import random
import re

from proctor_mocks.regexes import search_regex


def test_search_regex_agrees_with_re_module():
    rng = random.Random(0)
    classes = [r"\w", r"\W", r"\d", r"\s", r"\S", r"[\w-]", r"[^\d]", r"[\W]", r"[\s\S]", r"[^\S]", r"[\D]"]
    atoms = [*classes, *"aé.^$ ", r"\b", r"\n", "a{,2}", "(a|1)*", "b?"]
    for _ in range(400):
        regex = rng.choice(["", "(?i)", "(?m)"]) + "".join(rng.choices(atoms, k=rng.randint(1, 3)))
        for string in ("".join(rng.choices("aAb1 é٣\n\v-", k=rng.randint(0, 4))) for _ in range(8)):
            assert search_regex(regex, string) == bool(re.search(regex, string)), (regex, string)
