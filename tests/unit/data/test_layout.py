import pytest

from jaxrobust import InputError
from jaxrobust.data import load_dataset
from tests.unit.data.helpers import write_files

pytestmark = pytest.mark.filterwarnings("ignore:.*are skipped")


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ("images/1.png annotations/labels.csv", "annotations is not a class"),
        ("Images/1.png masks/1.png", "Images is not a class"),
        ("scans/1.png meta/1.xml", "meta is not a class"),
        ("train/cat/1.png val/cat/1.png", "contains splits"),
        ("seg_train/cat/1.png seg_train/dog/2.png seg_test/cat/3.png", "contains splits"),
        ("train2017/1.png val2017/2.png extra/3.png", "contains splits"),
        ("TrainSet/1.png TestSet/2.png", "contains splits"),
        ("photo/cat/1.png photo/dog/1.png sketch/cat/1.png sketch/dog/1.png", "one level down"),
        ("pets/cat/1.png pets/dog/1.png", "one level down"),
    ],
)
def test_load_dataset_rejects_directories_that_are_not_classes(tmp_path, names, message):
    with pytest.raises(InputError, match=message):
        load_dataset(write_files(tmp_path, names))
    assert len(load_dataset(tmp_path, check_layout=False)) == names.count(".png")


@pytest.mark.parametrize(
    "names",
    [
        "bus/1.png train/1.png",
        "bullet_train/1.png freight_train/1.png test_tube/1.png",
        "invalid/1.png valid/1.png",
        "mask/1.png no_mask/1.png",
        "n01/images/1.png n01/boxes.txt n02/images/1.png",
        "cat/siamese/1.png cat/tabby/1.png dog/pug/1.png dog/collie/1.png",
    ],
)
def test_load_dataset_accepts_unusual_class_directories(tmp_path, names):
    expected = sorted({name.partition("/")[0] for name in names.split()})
    assert list(load_dataset(write_files(tmp_path, names)).class_names) == expected
