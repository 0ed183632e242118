"""The closed formulas against the book's worked answers, which round C to 990e12."""

import pytest

from meshlens.commands.book import formulas as book
from meshlens.commands.book import torus
from meshlens.roofline.hardware.cluster import load_cluster
from meshlens.roofline.workload.models.load import load_model

H100 = load_cluster("h100")
ARRAY_BYTES = 2 * 1024 * 16384


@pytest.mark.parametrize(
    ("found", "answer"),
    [
        (book.ridge(H100), 296),
        (book.gather_s(ARRAY_BYTES, H100, 8), 65.2e-6),
        (1 / book.gather_s(1, H100, 256), 413e9),
        (1 / book.gather_s(1, H100, 16), 514e9),
        (book.all_to_all_s(ARRAY_BYTES, H100, 8), 8.16e-6),
        (book.all_to_all_s(ARRAY_BYTES, H100, 8, top_k=4), 4.08e-6),
        (book.all_to_all_s(ARRAY_BYTES, H100, 16), 21.0e-6),
        (book.critical_batch_limit(H100, across=False), 2200),
        (book.critical_batch_limit(H100, across=True), 2475),
        (book.critical_batch(H100, 16), 1925),
        (book.moe_critical_batch(H100, 128, 4), 79_200),
        (book.largest_tp_limit(H100, 28672, across=False), 13),
        (book.largest_tp_limit(H100, 28672, across=True), 11.6),
        (book.largest_tp(H100, 28672, 16), 14.9),
        (book.wide_expert(H100), 19_800),
        (book.pipeline_hop_s(H100, 2**22, 8192, 32), 2 * 2**17 * 8192 / 400e9),
        (book.pipeline_bubble(16, 32), 15 / 47),
        (book.pipeline_bubble(16, 32, virtual=4), 15 / 143),
        (2 * book.gather_s(140e9, load_cluster("gb200"), 72), 0.307),
    ],
)
def test_worked_answers(found, answer):
    assert found == pytest.approx(answer, rel=0.005)


def test_estimates_follow_the_model():
    narrow, wide = (
        {each.quantity: each for each in book.estimates(load_model(name), H100)}
        for name in ("deepseek-v3", "llama3-70b")
    )
    assert narrow["critical batch across nodes"].value == pytest.approx(2475 * 256 / 8, rel=0.005)
    assert "keep EP to 1 or 2 nodes" in narrow["width between the EP regimes"].note
    assert "can span many nodes" in wide["width between the EP regimes"].note
    assert wide["critical batch between racks"].value == pytest.approx(2500e12 / 3.6e12)


def test_the_books_best_split():
    """Its own example: 48,000 tokens on 64 chips, with F = 32,768, and two of the three axes for FSDP."""
    assert torus.best_fsdp(48_000, 64, 32_768, 2, 1) == pytest.approx(13.9, rel=0.02)
    assert torus.best_fsdp(4.19e6, 8960, 28_672, 2, 1) == pytest.approx(1618, rel=0.001)
