import pytest

from cegrpo.tasks.geometry.prompt import user_text


def test_user_text_lists_the_choices_before_the_instruction():
    assert user_text("Find x.", ["3", "4"], "Be brief.") == "Find x.\nA. 3\nB. 4\nBe brief."
    assert user_text("Find x.", None, "") == user_text("Find x.", (), "") == "Find x."


def test_choices_that_cannot_be_lettered_are_refused():
    with pytest.raises(ValueError, match="27 choices"):
        user_text("Find x.", ["1"] * 27, "")
    with pytest.raises(TypeError, match="not one string"):
        user_text("Find x.", "1234", "")
