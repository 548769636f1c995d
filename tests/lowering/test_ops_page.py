"""The page of supported ops follows the rules."""

from tests.lowering import ops_page
from torch_tpu.lowering.rules import RULES


def test_the_page_is_current():
    assert ops_page.PAGE.read_text(encoding="utf-8") == ops_page.text(), "Run python -m tests.lowering.ops_page"


def test_every_rule_says_what_it_takes():
    assert [op for op, rule in RULES.items() if not rule.function.__doc__] == []
