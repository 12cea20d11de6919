from ckptsvc.formats.torchfile.positions import Signature, match_states

A, B, ANYTHING = Signature((2,)), Signature((3,)), Signature(None)


def test_order_settles_equal_shapes():
    assert match_states([[A, A], [B, B]], [A, B, A, B]) == [[0, 2], [1, 3]]


def test_a_frozen_twin_leaves_a_doubt():
    assert match_states([[A, B]], [A, A, B]) == [[None, 2]]


def test_two_groups_of_equal_shapes_leave_a_doubt():
    assert match_states([[A], [A]], [A, A]) == [[None], [None]]


def test_a_slot_without_state_holds_its_place():
    assert match_states([[A, ANYTHING, A]], [A, A, A]) == [[0, 1, 2]]


def test_values_outrank_order_and_then_order_is_not_trusted():
    x, y, z = (Signature((2,), values) for values in "xyz")
    assert match_states([[y, x, z, z]], [x, y, z, z]) == [[1, 0, None, None]]


def test_one_candidate_is_never_given_twice():
    assert match_states([[A], [A]], [A]) == [[None], [None]]
