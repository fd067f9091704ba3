"""The study's rules, on runs that are made up, and its page against the runs that were made."""

import dataclasses
import math

import numpy as np
import pytest

import cegrpo
from cegrpo.config.checks import check, check_used
from cegrpo.stages.settings import method_of
from study import design, estimates, records, report
from study.records import Run
from study.run import first_stable, tuned


def runs_of(arm, curves, harvest=0):
    tokens = tuple(harvest + 100 * step for step in range(len(curves[0])))
    return [Run("chains:2", arm, "test", 1e-3, seed, c[-1], 2, tokens, c[:-1]) for seed, c in enumerate(curves)]


@pytest.mark.parametrize("task", design.TASKS.values(), ids=design.TASKS)
@pytest.mark.parametrize("arm", design.ARMS)
def test_every_setting_of_an_arm_is_read(task, arm):
    check(config := design.rl_config(task, "runs/sft", arm, 1e-3, 1))
    check_used(config, method_of(config))


@pytest.mark.parametrize(("peak", "tried"), [(1.25e-3, 3), (2e-3, 4), (3e-4, 6), (5e-3, 6)])
def test_tuning_widens_until_the_best_is_at_no_edge(peak, tried):
    rates = []

    def accuracy_at(rate):
        rates.append(rate)
        return -abs(math.log(rate / peak))

    assert (tuned((8e-4, 1.25e-3, 2e-3), accuracy_at), len(rates)) == (peak, tried)


def at_rate(rate, accuracies, arm="grpo"):
    return [dataclasses.replace(run, rate=rate) for run in runs_of(arm, [(40, last) for last in accuracies])]


def test_a_cell_counts_at_the_first_rate_at_which_no_run_collapses():
    made = {2e-3: at_rate(2e-3, (90, 19)), 8e-4: at_rate(8e-4, (35, 40))}
    assert first_stable([2e-3, 8e-4, 5e-4], made.__getitem__) == made[8e-4]
    runs = made[2e-3] + made[8e-4]
    assert report.cells_of(runs) == {"chains:2": {"grpo": made[8e-4]}}
    assert "| 0.002, where 1 collapsed |" in report.table(report.cells_of(runs, as_tuned=True)["chains:2"])
    with pytest.raises(ValueError, match="at a lower rate"):
        report.cells_of(runs + at_rate(5e-4, (95, 99)))


def test_a_baseline_that_a_collapse_lowered_is_also_met_at_the_other_arms_rate():
    fast, slow, tree = at_rate(8e-4, (76, 8, 77)), at_rate(5e-4, (70, 71, 72)), at_rate(8e-4, (75, 76, 78), "tree")
    runs = fast + slow + tree
    assert report.panels_of(report.cells_of(runs), runs) == {
        "Chains of 2": {"grpo": slow, "tree": tree},
        "Chains of 2, at one rate": {"grpo": fast[::2], "tree": tree[::2]},
    }


def test_gains_are_paired_by_seed():
    baseline, better = runs_of("grpo", [(0, 50), (0, 70), (0, 90)]), runs_of("tree", [(0, 51), (0, 72), (0, 93)])
    margin = 4.3027 / math.sqrt(3)
    assert estimates.mean(estimates.gains(better, baseline)) == pytest.approx((2, 2 - margin, 2 + margin), 1e-4)
    with pytest.raises(ValueError, match="same seeds"):
        estimates.gains(better[1:], baseline[:2])


def test_tokens_to_the_baselines_accuracy_count_the_harvest():
    baseline = runs_of("grpo", [(40, 50, 60)] * 2)
    assert estimates.share_of_tokens(runs_of("tree", [(40, 80, 90)] * 2), baseline) == (0.25,) * 3
    assert estimates.share_of_tokens(runs_of("frozen", [(40, 80, 90)] * 2, harvest=50), baseline) == (0.5,) * 3
    assert estimates.share_of_tokens(runs_of("tree", [(40, 50, 59)] * 2), baseline).low == math.inf


def test_one_lucky_batch_does_not_reach_the_target():
    assert estimates.tokens_to_reach(np.arange(4), np.array([40, 62, 50, 64]), 60) == 2.5


def test_records_are_read_as_they_were_written(tmp_path):
    written = runs_of("grpo", [(40.5, 50.0, 60.25), (41.0, 52.0, 0.0)])
    for run in written:
        records.append(tmp_path / "runs.csv", run)
    assert records.read(tmp_path / "runs.csv") == written


def test_the_recorded_runs_follow_the_design():
    runs = records.read(records.FILE)
    cells, as_tuned = report.cells_of(runs), report.cells_of(runs, as_tuned=True)
    assert all(cells[task].keys() == design.ARMS.keys() for task in design.DEPTHS)
    for name, arms in cells.items():
        task, budget = design.TASKS[name], np.mean([run.tokens[-1] for run in arms[design.BASELINE]])
        for arm, counted in arms.items():
            tuning = [run for run in runs if (run.task, run.arm, run.split) == (name, arm, "validation")]
            assert {run.seed for run in tuning} == {*task.tuning_seeds}
            means = {one.rate: np.mean([run.accuracy for run in tuning if run.rate == one.rate]) for one in tuning}
            assert as_tuned[name][arm][0].rate == tuned(task.first_rates, means.__getitem__)
            assert [run.seed for run in counted] == [*task.seeds]
            assert {run.updates for run in counted} == {task.steps}
            assert not any(run.collapsed for run in counted)
            assert np.mean([run.tokens[-1] for run in counted]) == pytest.approx(budget, rel=0.05)


def test_the_page_has_the_tables_of_the_recorded_runs():
    page = (records.FILE.parents[1] / "docs" / "study.md").read_text(encoding="utf-8")
    cells = report.cells_of(runs := records.read(records.FILE))
    for line in report.tables(cells, report.panels_of(cells, runs)).splitlines():
        assert line in page


def test_the_preset_tree_is_the_arm_that_won():
    cells = report.cells_of(records.read(records.FILE))

    def gain(arm, *tasks):
        return estimates.mean(np.mean([estimates.gains(cells[t][arm], cells[t][design.BASELINE]) for t in tasks], 0))

    leader = max(design.ARMS, key=lambda arm: gain(arm, *design.DEPTHS).value)
    assert min(gain(leader, *design.DEPTHS).low, gain(leader, design.CONFIRMATION).low) > 0
    expected = cegrpo.load_config("paper")
    expected.update_from_flattened_dict(design.ARMS[leader])
    assert cegrpo.load_config("tree").to_dict() == expected.to_dict()
