import numpy as np
import pytest

from regraft.data.splits import apply_split, carve_validation, merge_groups, parse_split, stratified_parts
from regraft.data.table import ImageTable, Sample
from regraft.errors import DataError, SettingsError


def divide(targets, shares, groups=None, seed=0):
    groups = np.arange(len(targets)) if groups is None else groups
    return stratified_parts(targets, groups, [f"{row}.jpg" for row in range(len(targets))], shares, seed)


def table_of(**per_class):
    names = [(s, c, f"{s}/{c}/{n}.jpg") for s, count in per_class.items() for c in "ab" for n in range(count)]
    samples = [Sample(name, name, name, (label,), split) for split, label, name in names]
    return ImageTable(samples=samples, classes=("a", "b"), origin="photos"), np.arange(len(samples))


def test_groups_join_through_any_partition():
    groups = merge_groups(6, ["x", "x", None, None, "y", None], np.array([0, 1, 2, 3, 1, 3]))
    assert groups.tolist() == [0, 0, 1, 2, 0, 2]
    assert merge_groups(3).tolist() == [0, 1, 2]
    assert not merge_groups(20_000, np.arange(20_000) // 2, np.arange(1, 20_001) // 2).any()


@pytest.mark.parametrize(
    ("classes", "size", "shares"),
    [(102, 10, (0.6, 0.2, 0.2)), (100, 5, (0.9, 0.1)), (100, 2, (0.9, 0.1)), (50, 7, (0.7, 0.15, 0.15))],
)
def test_shares_hold_overall_and_in_each_class(classes, size, shares):
    targets = np.repeat(np.arange(classes), size)
    parts = divide(targets, shares)
    assert np.bincount(parts) == pytest.approx(np.multiply(shares, len(targets)), abs=1.5)
    for label in range(classes):
        counts = np.bincount(parts[targets == label], minlength=len(shares))
        assert np.abs(counts - np.multiply(shares, size)).max() < 1.2


@pytest.mark.parametrize("multilabel", [False, True])
@pytest.mark.parametrize("seed", range(8))
def test_groups_stay_whole_every_class_trains_and_order_is_ignored(seed, multilabel):
    random = np.random.default_rng(seed)
    targets = random.random((200, 30)) < 0.02 if multilabel else random.zipf(1.5, 200) % 40
    groups, names = random.integers(0, 90, 200), np.array([f"{row}.jpg" for row in range(200)])
    parts = stratified_parts(targets, groups, names, (0.2, 0.4, 0.4), seed)
    assert all(len(set(parts[groups == group])) == 1 for group in groups)
    present = targets if multilabel else np.eye(40, dtype=bool)[targets]
    assert np.array_equal(present[parts == 0].any(0), present.any(0))
    order = random.permutation(200)
    again = stratified_parts(targets[order], 500 - groups[order], names[order], (0.2, 0.4, 0.4), seed)
    assert np.array_equal(again, parts[order])


def test_the_seed_changes_the_split():
    targets = np.arange(100) % 2
    assert (divide(targets, (0.5, 0.5), seed=0) != divide(targets, (0.5, 0.5), seed=1)).sum() > 25


def test_rare_labels_reach_every_part():
    targets = np.random.default_rng(0).random((1000, 6)) < [0.5, 0.3, 0.1, 0.03, 0.015, 0.01]
    parts = divide(targets, (0.6, 0.2, 0.2))
    for part in (1, 2):
        assert targets[parts == part].sum(0) == pytest.approx(0.2 * targets.sum(0), rel=0.05, abs=1.5)
        assert (parts == part).sum() == pytest.approx(200, abs=3)


def test_held_out_images_come_from_large_groups_too():
    groups = np.append(np.repeat(np.arange(50), 10), np.arange(50, 550))
    parts = divide(np.zeros(1000, int), (0.8, 0.2), groups)
    assert (parts[:500].sum(), parts[500:].sum()) == (100, 100)


@pytest.mark.parametrize(
    ("text", "shares"),
    [
        ("60/20/20", (0.6, 0.2, 0.2)),
        ("80 / 20", (0.8, 0.2, 0)),
        (".8/0/.2", (0.8, 0, 0.2)),
        ("33%/33%/33%", (1 / 3,) * 3),
    ],
)
def test_parse_split(text, shares):
    assert parse_split(text) == pytest.approx(shares)


@pytest.mark.parametrize(
    "text", ["", "80", "a/b", "60/20", "0/50/50", "100/0", "120/-20", "nan/1", "1/1/1/97"]
)
def test_a_bad_split_shows_good_ones(text):
    with pytest.raises(SettingsError, match="60/20/20"):
        parse_split(text)


def test_apply_split_divides_only_the_training_images():
    assert apply_split(*table_of(train=10), (0.6, 0.2, 0.2), 0).counts() == {"train": 12, "val": 4, "test": 4}
    table, groups = table_of(train=10, test=3)
    divided = apply_split(table, groups, parse_split("80/20"), 0)
    assert divided.counts() == {"train": 16, "val": 4, "test": 6}
    assert np.array_equal(divided.rows("test"), table.rows("test"))
    assert "--split 80/20 " in divided.reading[-1]


def test_apply_split_refuses_what_it_cannot_do():
    with pytest.raises(SettingsError, match=r"its own test images.*--split 80/20"):
        apply_split(*table_of(train=10, test=3), (0.6, 0.2, 0.2), 0)
    with pytest.raises(DataError, match="no image for val"):
        apply_split(*table_of(train=1), (0.8, 0.2), 0)


def test_validation_is_carved_from_the_split_that_is_named():
    table, groups = table_of(train=10, test=10)
    assert carve_validation(table, groups, 0.1, 0, "train").counts() == {"train": 18, "val": 2, "test": 20}
    assert carve_validation(table, groups, 0.5, 0, "test").counts() == {"train": 20, "val": 10, "test": 10}
    assert carve_validation(*table_of(train=4), 0.5, 0, "test").counts() == {"train": 8}
