from tests.card.kernels import KNOWN
from tests.rigs.commands import ROOT


def test_the_docs_explain_each_kernel_that_the_card_may_lack():
    page = (ROOT / "docs/design/testing.md").read_text()
    assert [name for name in KNOWN["not_listed"] if f"| `{name}` |" not in page] == []
