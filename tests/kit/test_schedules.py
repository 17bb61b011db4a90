import pytest

from harness.kit import schedules


@pytest.mark.parametrize(
    ("schedule", "progress", "expected"),
    [
        (schedules.compute_half_cosine, [0, 1 / 3, 1], [1, 0.75, 0]),
        (lambda progress: schedules.compute_half_cosine(progress, 0.2), [0, 0.5, 1], [1, 0.6, 0.2]),
        (schedules.compute_fixmatch_cosine, [0, 0.5, 1], [1, 0.773010, 0.195090]),
        (schedules.compute_staircase, [epoch / 3000 for epoch in (25, 499, 500, 2999)], [0.5, 1, 0.1, 1e-5]),
        (lambda step_index: schedules.compute_warmup(step_index, 4), [0, 3, 9], [0.25, 1, 1]),
    ],
)
def test_schedule_matches_its_formula(schedule, progress, expected):
    assert list(map(schedule, progress)) == pytest.approx(expected, rel=1e-5)
