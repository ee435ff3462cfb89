import pytest

from dashboard.explain.room_bars import RoomBar


@pytest.mark.parametrize(("wanted", "said"), [(500, "700 MB free"), (900, "200 MB short"), (1500, "500 MB too small")])
def test_a_bar_gives_the_shortfall_that_the_sentence_beside_it_gives(wanted, said):
    assert RoomBar("memory", total=1000, lasting=300, ending=0, wanted=wanted).amounts == said
