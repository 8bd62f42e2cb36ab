"""Questions across the user's files go by their syntax, and not by their text."""

import pytest

from lit_stallwatch._source.sources import Sources


@pytest.mark.parametrize(
    ("source", "line"),
    [
        ("# eval_dataset\nprint('no eval_dataset yet')", None),
        ("\nTrainer(eval_dataset=rows)", 2),
        ("\n\nTrainer(**{'eval_dataset': rows})", 3),
    ],
)
def test_a_name_is_used_as_a_keyword_or_a_key_but_not_in_prose(source, line):
    use = Sources({"train.py": source}).first_use("eval_dataset")

    assert (use and use.line) == line


def test_the_values_that_a_name_is_given():
    source = "a.size = 1\nsize = 2\nf(size=3)\ndef g(size=4): ...\n{'size': 5}\nsize.other = 6\nf(size)"

    assert [value.line for value in Sources({"train.py": source}).values_given("size")] == [1, 2, 3, 4, 5]
