from tandem.scheduler.spec.depth import DepthPolicy


def test_the_depth_follows_the_costs_that_were_measured():
    policy = DepthPolicy((0, 3, 7))
    policy.count_step()
    policy.step_seconds = {(1, 0): 0.030, (1, 3): 0.035, (1, 7): 0.036, (8, 0): 0.032, (8, 3): 0.045, (8, 7): 0.080}
    assert [policy.choose(sequences, 8) for sequences in (1, 2, 8)] == [7, 3, 3]
    policy.acceptance = 0.99
    assert policy.choose(8, 8) == 7
