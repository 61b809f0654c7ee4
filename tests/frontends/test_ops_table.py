from docs.ops_table import PAGE, current_page


def test_the_table_of_ops_is_current():
    assert PAGE.read_text() == current_page(), "run `python -m docs.ops_table`"
