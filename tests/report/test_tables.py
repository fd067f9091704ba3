import pytest

from cegrpo.report import evaluations
from cegrpo.report.tables import Table, markdown


def test_a_table_is_aligned_under_its_title_and_above_its_note():
    table = Table("Results", ["", "count"], [["base", 12], ["RL", None]], "A note.")
    assert markdown([table, "", "*More*"]).split("\n") == [
        *("## Results", ""),
        *("|      | count |", "| ---- | ----: |", "| base |    12 |", "| RL   |       |", ""),
        *("A note.", "", "*More*"),
    ]


def test_cells_stay_text():
    cell = "a|b\n\x1b[2J<img src=x> ![i](http://e.org) `c` *d* _e_ top_k \\"
    assert markdown([Table("", ["h"], [[cell]])]).split("\n")[2] == (
        r"| a\|b \[2J\<img src=x\> !\[i\](http\://e.org) \`c\` \*d\* \_e\_ top_k \\ |"
    )


def test_the_papers_rows_give_its_means():
    means = [sum(column) / 9 for column in zip(*evaluations.PAPER.values(), strict=True)]
    assert means == pytest.approx([67.95, 49.26, 69.55, 72.61, 76.04], abs=0.006)
