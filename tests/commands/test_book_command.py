import functools

import pytest

from meshlens.commands.book import command as book


@pytest.mark.slow
def test_the_book_in_every_format(meshlens, tiny, monkeypatch):
    compare = book.compare_with_book
    once = functools.cache(lambda model, cluster, seq_len: compare(model, cluster, seq_len=seq_len))
    monkeypatch.setattr(book, "compare_with_book", lambda model, cluster, seq_len, **_: once(model, cluster, seq_len))

    document = meshlens(f"book {tiny} --ideal --format=json").json
    found = {(each["strategy"], each["gpus"]): each["compiled"] for each in document["crossovers"]}
    assert found["DP", 8] == pytest.approx(2200 * 7 / 8, rel=0.01)
    assert found["FSDP", 64] == pytest.approx(2475 * 7 / 8, rel=0.01)
    assert {each["program"] for each in document["comparisons"]} == {"the book's MLP", "tiny"}

    words = meshlens(f"book {tiny}").words
    assert "the third matrix +50%" in words and f"{found['DP', 8]:,.0f}" in words and "GB200 NVL72" in words
    tables = {row["table"] for row in meshlens(f"book {tiny} --format=csv").csv}
    assert tables == {"terms", "crossovers", "estimates", "decoding"}
    assert [each["batch"] for each in document["decoding"]] == [1, 32, 1024]
