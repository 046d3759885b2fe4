import math

import pytest
import torch

from upwell_export.distill.recipe import UNLABELLED, Recipe


def test_the_loss_is_scaled_kl_plus_the_hard_labels():
    # At temperature 2 the teacher says (3/4, 1/4) and the student (1/3, 2/3); at 1 the student (1/5, 4/5).
    teacher, student = torch.tensor([[9.0, 1.0]] * 2).log(), torch.tensor([[1.0, 4.0]] * 2).log()
    soft = 4 * (0.75 * math.log(0.75 * 3) + 0.25 * math.log(0.25 * 1.5))
    losses = Recipe(temperature=2, hard_weight=0.25).losses(student, teacher, torch.tensor([1, UNLABELLED]))
    assert losses.tolist() == pytest.approx([0.75 * soft - 0.25 * math.log(each) for each in (0.8, 0.2)])


def test_each_pass_reads_every_example_once_in_a_new_order():
    rows = [row for step in range(5) for row in Recipe(batch_size=4).rows(step, 10)]
    assert sorted(rows[:10]) == sorted(rows[10:]) == list(range(10))
    assert rows[:10] != rows[10:]


@pytest.mark.parametrize("steps", [1, 2, 50])
def test_the_rate_reaches_its_peak_and_no_step_is_wasted(steps):
    rates = [Recipe(learning_rate=2).rate(step, steps) for step in range(steps)]
    assert max(rates) == 2 and min(rates) > 0
