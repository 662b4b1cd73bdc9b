"""Writers of datasets for the unit and integration tests of `jaxrobust.data`."""

import io

from PIL import Image


def write_files(root, names):
    """Writes the space-separated paths in `names`: a black image for a PNG, else an empty file."""
    for name in names.split():
        path = root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.suffix == ".png":
            Image.new("RGB", (4, 4)).save(path)
        else:
            path.touch()
    return root


def write_tfds(directory, data):
    """Writes 8 px grey images in three classes as `tfds build` does, without TensorFlow."""
    import tensorflow_datasets as tfds
    from array_record.python.array_record_module import ArrayRecordWriter
    from tensorflow_datasets.proto import tf_example_pb2

    directory.mkdir(parents=True)
    split_infos = []
    for split in ("train", "validation"):
        path = f"{directory}/shades-{split}.array_record-00000-of-00001"
        writer = ArrayRecordWriter(path, "group_size:1")
        for image, label in zip(data.images, data.labels, strict=True):
            png = io.BytesIO()
            Image.fromarray(image[..., 0]).save(png, "PNG")
            example = tf_example_pb2.Example()
            example.features.feature["image"].bytes_list.value.append(png.getvalue())
            example.features.feature["label"].int64_list.value.append(label)
            writer.write(example.SerializeToString())
        writer.close()
        split_infos.append(tfds.core.SplitInfo(split, [len(data)], 1))
    features = {
        "image": tfds.features.Image(shape=(8, 8, 1)),
        "label": tfds.features.ClassLabel(names=["dark", "grey", "bright"]),
    }
    tfds.folder_dataset.write_metadata(
        data_dir=directory,
        features=tfds.features.FeaturesDict(features),
        split_infos=split_infos,
        check_data=False,
    )


def block_network(monkeypatch):
    """Makes any connection or DNS lookup fail the test before it leaves the process."""

    def fail(*_):
        raise AssertionError("Unexpected network access.")

    monkeypatch.setattr("socket.socket.connect", fail)
    monkeypatch.setattr("socket.getaddrinfo", fail)
