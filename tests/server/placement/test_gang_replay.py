from benchmarks.placement.gangs import (
    Tree,
    closeness,
    first_fit,
    make_schedule,
    replay_benchfleet,
    replay_model,
    slurm_tree,
)


def test_the_model_of_slurm_takes_the_tightest_leaf_or_else_the_largest_and_then_the_nearest():
    tree, free = Tree(16, 4, 2), {0, 1, 2, 3, 4, 8, 9, 10, 12, 13, 14}
    assert slurm_tree(tree, free, 3) == [8, 9, 10]
    assert slurm_tree(tree, free, 5) == [0, 1, 2, 3, 4]
    assert slurm_tree(tree, free, 6) == [8, 9, 10, 12, 13, 14]


def test_as_many_gangs_are_under_one_switch_as_with_slurms_tree_and_far_more_than_with_first_fit():
    tree = Tree(128, 8, 4)
    schedule = make_schedule(seed=0, jobs=600, nodes=tree.nodes, load=0.7)
    ours, _ = closeness(tree, replay_benchfleet(tree, schedule))
    assert ours > closeness(tree, replay_model(tree, slurm_tree, schedule))[0] - 0.03
    assert ours > closeness(tree, replay_model(tree, first_fit, schedule))[0] + 0.4
