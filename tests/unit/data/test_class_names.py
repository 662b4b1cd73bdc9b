import pytest

from jaxrobust import InputError
from jaxrobust.data.class_names import map_names_to_labels, read_class_names


def test_read_class_names_normalizes_bom_whitespace_and_accents(tmp_path):
    (tmp_path / "names.txt").write_bytes("\ufeffdog\r\ncafe\u0301 \r\ncat\r\n\r\n".encode())
    assert read_class_names(tmp_path / "names.txt") == ("dog", "caf\u00e9", "cat")


def test_read_class_names_rejects_repeated_name(tmp_path):
    (tmp_path / "names.txt").write_text("dog\ncat\ndog")
    with pytest.raises(InputError, match="repeated: 'dog'"):
        read_class_names(tmp_path / "names.txt")


@pytest.mark.parametrize(
    ("data_names", "model_names", "class_count", "expected"),
    [
        (["bird", "cat"], ("dog", "cat", "bird"), 3, [2, 1]),
        (["n01443537", "n15075141"], None, 1000, [1, 999]),
        (["3", "7"], None, 10, [3, 7]),
        (["cat", "dog"], None, 2, [0, 1]),
    ],
    ids=["names", "wordnet_ids", "numbers", "positions"],
)
def test_map_names_to_labels_returns_logit_indices(data_names, model_names, class_count, expected):
    assert map_names_to_labels(data_names, model_names, class_count).tolist() == expected


@pytest.mark.parametrize(
    ("data_names", "model_names", "class_count", "message"),
    [
        (["cats"], ("dog", "cat"), 2, r"no class named cats.*Did you mean cat"),
        (["crane"], ("crane", "crane"), 2, "several classes named crane"),
        (["cat", "dog"], None, 3, "ambiguous"),
        (sorted(map(str, range(12))), None, 12, "ambiguous"),
        (["1", "10", "2"], None, 3, "ambiguous"),
    ],
)
def test_map_names_to_labels_rejects_unknown_or_ambiguous_names(
    data_names, model_names, class_count, message
):
    with pytest.raises(InputError, match=message) as error:
        map_names_to_labels(data_names, model_names, class_count)
    assert error.value.parameter == "class_names"


def test_map_names_to_labels_accepts_wordnet_ids_only_for_imagenet_order():
    names = ["tench, Tinca tinca", "goldfish", *map(str, range(2, 999)), "toilet tissue"]
    names[500] = "cliff dwelling"
    assert map_names_to_labels(["n01443537"], tuple(names), 1000).tolist() == [1]
    with pytest.raises(InputError, match="no class named n01443537"):
        map_names_to_labels(["n01443537"], tuple(reversed(names)), 1000)
