import jax.numpy as jnp
import numpy as np

from cegrpo.sampling.drafts import NO_TOKEN, NgramTable, guess


def guesses(context, others=(), count=3):
    table = NgramTable(64)
    for responses in others:
        table.add(responses)
    recent = jnp.array([[NO_TOKEN] * (32 - len(context)) + context])
    return np.asarray(guess(recent, jnp.asarray(table.cells), count))[0].tolist()


def test_its_own_context_is_copied_from_the_longest_match_and_then_the_latest():
    assert guesses([1, 2, 3, 4, 5, 9, 2, 7, 1, 2]) == [3, 4, 5]
    assert guesses([2, 3, 8, 2, 4, 6, 5, 2]) == [4, 6, 5]


def test_a_loop_shorter_than_the_draft_goes_on():
    assert guesses([7, 8, 7, 8, 7], count=5) == [8, 7, 8, 7, 8]


def test_other_responses_give_their_commonest_continuation():
    assert guesses([9, 1, 2], [[[1, 2, 6, 6, 6], [1, 2, 3, 4, 5], [1, 2, 3, 4, 5]]]) == [3, 4, 5]


def test_votes_add_up_over_calls():
    assert guesses([1, 2], [[[1, 2, 3]]] * 3 + [[[1, 2, 4]]], 1) == [3]
    assert guesses([1, 2], [[[1, 2, 3]]] + [[[1, 2, 4]]] * 2, 1) == [4]


def test_the_longer_match_wins_wherever_it_is():
    assert guesses([2, 8, 1, 2], [[[1, 2, 3]]], 1) == [3]
    assert guesses([5, 1, 2, 8, 5, 1, 2], [[[1, 2, 3]]], 1) == [8]


def test_no_ngram_spans_two_responses():
    assert guesses([6, 1, 2], [[[1, 2], [3, 4]]], 1) != [3]
