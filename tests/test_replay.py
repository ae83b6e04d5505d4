"""Q-learning from archived moves, and telling a fall in accuracy from noise."""

from functools import reduce

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cobotstream.models.balance.qlearning import GAMMA, five_moves, learn_policy, reward
from cobotstream.models.balance.replay import Moves, replay, replay_moves
from cobotstream.models.drift import ALERT_AT, LEARNED, Drift
from cobotstream.models.measures import MEASURES


def test_replay_settles_on_the_values_of_value_iteration_and_leaves_unseen_pairs_alone():
    after, earned = five_moves()
    exact = reduce(lambda q, _: earned + GAMMA * q.max(axis=1)[after], range(300), np.zeros((5, 5)))
    states, actions = np.indices((5, 5)).reshape(2, -1)[:, [*range(4), *range(5, 25)]]
    start = np.zeros((5, 5))
    start[0, 4] = -7

    q, curve = replay(start, states, actions, earned[states, actions], after[states, actions])

    np.testing.assert_allclose(q[states, actions], exact[states, actions], atol=0.01)
    assert q[0, 4] == -7
    assert curve[-1]["largest_change"] < curve[0]["largest_change"] / 100
    assert curve[-1]["q_sum"] == pytest.approx(q.sum())


def test_a_robot_that_never_explored_still_learns_that_its_table_is_longer():
    policy, rng = learn_policy(0)[0], np.random.default_rng(0)

    def levelled(policy, tilt_deg):
        turn_deg = np.degrees(policy.turn_rad(np.radians(tilt_deg)))
        return turn_deg, tilt_deg - 0.6 * turn_deg + rng.normal(0, 0.1, len(tilt_deg))

    tilt_deg = rng.uniform(0.3, 5, 300) * rng.choice([-1, 1], 300)
    turn_deg, left_deg = levelled(policy, tilt_deg)
    left_deg[::10] += 6  # the person lifts their end
    moves = Moves(tilt_deg, turn_deg, left_deg, reward(left_deg))
    better, _, tried = replay_moves(policy, moves)

    assert moves.response() == pytest.approx(0.6, abs=0.03)
    assert (tried.sum(), (tried > 0).sum()) == (300, 10)
    assert np.abs(levelled(better, tilt_deg)[1]).mean() < 0.5 * np.abs(levelled(policy, tilt_deg)[1]).mean()
    assert [better.q[state] for state in (0, 6, 12)] == [
        policy.q[state] for state in (0, 6, 12)
    ]  # never seen


def drifts(errors, measure="slot", naive_errors=None):
    states = [Drift()]
    for at, error in enumerate(errors):
        states.append(states[-1].after(MEASURES[measure], at + 1, error, naive_errors and naive_errors[at]))
    return states[1:]


def test_a_week_of_noisy_scores_raises_no_alert():
    errors = np.random.default_rng(0).beta(
        0.4, 2.3, 7 * 8640
    )  # 15% ± 19%, as the simulated cell's reaches are

    assert not any(state.alert for state in drifts(errors.tolist()))


@given(st.lists(st.floats(0, 1e9), max_size=ALERT_AT - 1))
def test_no_short_spell_raises_an_alert_however_bad(spell):
    assert not any(state.alert for state in drifts([0.1] * 20 + spell + [0.1] * 20))


def test_a_sustained_fall_raises_an_alert_that_knows_its_start_and_ends_with_it():
    states = drifts([0.1] * 20 + [0.6] * 30 + [0.1] * 30)

    assert [at for at, state in enumerate(states) if state.alert] == list(range(27, 59))
    assert {state.worse_since_ns for state in states if state.alert} == {21}


def test_slow_decay_is_not_taken_for_the_new_normal():
    assert drifts([0.1] * LEARNED + np.linspace(0.1, 0.5, 20_000).tolist())[-1].alert


def test_brisker_work_is_not_the_models_fault():
    errors = [40] * 20 + [120] * 20

    assert not drifts(errors, "position", [3 * error for error in errors])[-1].alert
    assert drifts(errors, "position", [120] * 40)[-1].alert
