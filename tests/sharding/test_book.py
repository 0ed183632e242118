import pytest

from meshlens.commands.book.comparison import compare_with_book
from meshlens.commands.book.result import MLP
from meshlens.roofline.workload.models import Model

pytestmark = pytest.mark.compiler

MODEL = Model(layers=4, d_model=2048, d_ff=8192, heads=16, kv_heads=8, head_dim=128, vocab=32768)


@pytest.fixture(scope="module")
def book():
    return compare_with_book(MODEL, "h100", seq_len=1024)


def crossover(book, strategy, placement):
    return next(each for each in book.crossovers if (each.strategy, each.placement) == (strategy, placement))


@pytest.mark.parametrize(
    ("strategy", "placement", "answer"),
    [
        *((strategy, "1 node", 2200 * 7 / 8) for strategy in ("DP", "FSDP")),
        *((strategy, "2 nodes", 1925) for strategy in ("DP", "FSDP")),
        *((strategy, "8 nodes", 2475 * 7 / 8) for strategy in ("DP", "FSDP", "FSDP×TP")),
        ("TP", "1 node", 28672 / 2200 * 8 / 7),
        ("TP", "2 nodes", 14.9),
        ("TP", "8 nodes", 28672 / 2475 * 8 / 7),
    ],
)
def test_compiled_crossovers_land_within_one_percent(book, strategy, placement, answer):
    found = crossover(book, strategy, placement)
    assert (found.compiled, found.book) == pytest.approx((answer, answer), rel=0.01)


def test_two_nodes_get_the_books_own_answer_too(book):
    assert crossover(book, "DP", "2 nodes").quoted == pytest.approx(2475 / 2, rel=0.01)
    assert int(crossover(book, "TP", "2 nodes").quoted) == 19


def test_the_books_mlp_compiles_to_its_formulas(book):
    comparisons = [each for each in book.comparisons if each.program == MLP]
    assert [(each.strategy, len(each.terms)) for each in comparisons] == [
        ("DP", 3),
        ("FSDP", 4),
        ("TP", 4),
        ("FSDP×TP", 6),
    ]
    for term in (term for each in comparisons for term in each.terms):
        assert term.compiled == pytest.approx(term.book, rel=1e-9)


def test_named_differences_explain_a_real_layer(book):
    terms = [term for each in book.comparisons if each.program != MLP for term in each.terms]
    assert len(terms) == 17 and not book.notes
    for term in terms:
        assert term.compiled > 1.3 * term.book
        assert abs(term.remainder) < 0.005 * term.compiled, term
        assert term.book + sum(each.size for each in term.differences) + term.remainder == pytest.approx(term.compiled)
    names = {each.name for term in terms for each in term.differences}
    assert {"the third matrix", "attention's projections", "remat", "the head"} <= names


def test_remat_lowers_a_real_models_critical_batch(book):
    """Its backward pass does more arithmetic for the same traffic."""
    found = crossover(book, "FSDP", "8 nodes")
    assert 0.3 * found.compiled < found.model < 0.8 * found.compiled


@pytest.fixture(scope="module")
def on_tpus():
    return compare_with_book(MODEL, "tpu-v5p", seq_len=1024)


@pytest.mark.parametrize(
    ("strategy", "placement", "rule", "exact"),
    [
        *((strategy, "1 axis", 2550, 7 / 8) for strategy in ("DP", "FSDP")),
        *((strategy, "3 axes", 850, 511 / 512) for strategy in ("DP", "FSDP")),
        ("TP", "1 axis", 11.24, 8 / 7),
        ("FSDP×TP", "2 + 1 axes", 2550 / 2 / 8, 63 / 64),
        ("FSDP×TP", "best split", 113.4, 63 / 64 * 7 / 8),
        ("FSDP×TP", "131,072 tokens", (131_072 * 512 * 2 / 28_672) ** 0.5, (7 / 8 * 64 / 63) ** 0.5),
        ("DP×FSDP", "8 slices", 73_440, 7 / 8),
    ],
)
def test_on_a_torus_compiled_crossovers_land_on_the_books_tpu_answers(on_tpus, strategy, placement, rule, exact):
    found = crossover(on_tpus, strategy, placement)
    assert found.quoted == pytest.approx(rule, rel=0.001)
    assert (found.compiled, found.book) == pytest.approx((rule * exact, rule * exact), rel=0.01)


def test_the_book_speaks_of_chips_on_a_torus(on_tpus):
    assert "tokens a chip" in repr(on_tpus) and "GPU" not in repr(on_tpus) and "node" not in repr(on_tpus)
