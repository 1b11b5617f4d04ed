"""DALI, FFCV, SPDL, webdataset and litdata, each on its fast path, and the writers of their files.

The arguments are those of loaders.py. A library is imported only in the process that runs it.
"""

import random
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import harness
import loaders
import numpy as np
import steady
import torch
import torchvision
from loaders import BATCH_SIZE, LAPS

MEAN, STD = np.array(harness.MEAN) * 255, np.array(harness.STD) * 255
CENTRE = 224 / 256


def converted(root: Path, library: str) -> Path:
    return root.with_name(f"{root.name}-{library}")


def shuffled_files(root: Path) -> list[tuple[str, int]]:
    samples = torchvision.datasets.ImageFolder(root).samples
    return random.Random(0).sample(samples, len(samples))


def dali(root: Path, work: str, workers: int, endless: bool) -> Iterator[Any]:
    """It decodes only the crop, for evaluation too, and hands its batches to torch without a copy."""
    from nvidia.dali import fn, math, pipeline_def, types
    from nvidia.dali.plugin.pytorch import DALIGenericIterator, LastBatchPolicy

    training = work == "training"

    @pipeline_def(batch_size=BATCH_SIZE, num_threads=workers, device_id=None, exec_dynamic=True)
    def pipeline() -> Any:
        files, labels = fn.readers.file(file_root=str(root), shuffle_after_epoch=training, name="files")
        if training:
            images = fn.decoders.image_random_crop(files, random_area=[0.08, 1.0], random_aspect_ratio=[3 / 4, 4 / 3])
        else:
            shape = fn.peek_image_shape(files, dtype=types.FLOAT)
            side = math.floor(math.min(shape[0], shape[1]) * CENTRE)
            images = fn.decoders.image_crop(files, crop_h=side, crop_w=side)
        images = fn.resize(images, size=[224, 224], interp_type=types.INTERP_LINEAR, antialias=True)
        mirror = fn.random.coin_flip() if training else 0
        return fn.crop_mirror_normalize(images, mean=MEAN.tolist(), std=STD.tolist(), mirror=mirror), labels

    epoch = {} if endless else {"reader_name": "files", "last_batch_policy": LastBatchPolicy.PARTIAL}
    batches = DALIGenericIterator(pipeline(), ["images", "labels"], **epoch)
    return ((batch["images"], batch["labels"].squeeze(1)) for (batch,) in batches)


def write_ffcv(root: Path, work: str, target: Path) -> None:
    from ffcv.fields import IntField, NDArrayField, RGBImageField
    from ffcv.writer import DatasetWriter

    if work == "fashion":
        data = torchvision.datasets.FashionMNIST(root, transform=lambda image: np.array(image)[None])
        field = NDArrayField(np.dtype("uint8"), (1, 28, 28))
    else:
        data = torchvision.datasets.ImageFolder(root)
        field = RGBImageField("jpg", max_resolution=500, jpeg_quality=90)
    writer = DatasetWriter(str(target / "data.beton"), {"image": field, "label": IntField()}, num_workers=steady.CORES)
    writer.from_indexed_dataset(data)


def ffcv_grey_normalize() -> Any:
    """FFCV's own NormalizeImage needs three channels. This is a compiled operation of the same kind."""
    from ffcv.pipeline.allocation_query import AllocationQuery
    from ffcv.pipeline.compiler import Compiler
    from ffcv.pipeline.operation import Operation

    class Normalize(Operation):
        def generate_code(self) -> Any:
            parallel_range = Compiler.get_iterator()
            mean, scale = np.float32(loaders.FASHION_MEAN * 255), np.float32(1 / (loaders.FASHION_STD * 255))

            def normalize(images: Any, out: Any) -> Any:
                for sample in parallel_range(len(images)):
                    source, target = images[sample].ravel(), out[sample].ravel()
                    for pixel in range(len(source)):
                        target[pixel] = (np.float32(source[pixel]) - mean) * scale
                return out

            normalize.is_parallel = True
            return normalize

        def declare_state_and_memory(self, state: Any) -> Any:
            dtype = np.dtype("float32")
            return replace(state, jit_mode=True, dtype=dtype), AllocationQuery(state.shape, dtype)

    return Normalize()


def ffcv(root: Path, work: str, workers: int, endless: bool) -> Any:
    """Its photos stay channels-last in memory, as it prefers: it is spared the transposition."""
    from ffcv import transforms as F
    from ffcv.fields import decoders
    from ffcv.loader import Loader, OrderOption
    from ffcv.reader import Reader

    finish = [F.NormalizeImage(MEAN, STD, np.float32), F.ToTensor(), F.ToTorchImage()]
    image = {
        "training": [decoders.RandomResizedCropRGBImageDecoder((224, 224)), F.RandomHorizontalFlip(), *finish],
        "evaluation": [decoders.CenterCropRGBImageDecoder((224, 224), CENTRE), *finish],
        "fashion": [decoders.NDArrayDecoder(), ffcv_grey_normalize(), F.ToTensor()],
    }[work]
    path = str(converted(root, "ffcv") / "data.beton")
    laps = LAPS if endless and work != "fashion" else 1  # Fashion-MNIST's epochs have their real length
    return Loader(
        path,
        BATCH_SIZE,
        num_workers=workers,
        os_cache=True,
        order=OrderOption.SEQUENTIAL if work == "evaluation" else OrderOption.RANDOM,
        indices=np.tile(np.arange(Reader(path).num_samples, dtype=np.uint64), laps),
        pipelines={"image": image, "label": [decoders.IntDecoder(), F.ToTensor(), F.Squeeze(1)]},
        drop_last=False,
    )


def spdl_filters(work: str, width: int, height: int) -> str:
    """FFmpeg's filters for one image. They crop first, and convert the colours as they resize."""
    flip = ""
    across = down = int(min(width, height) * CENTRE)
    left, top = (width - across) // 2, (height - down) // 2
    if work == "training":
        for _ in range(10):
            area, ratio = width * height * random.uniform(0.08, 1), (4 / 3) ** random.uniform(-1, 1)
            sides = round((area * ratio) ** 0.5), round((area / ratio) ** 0.5)
            if 0 < sides[0] <= width and 0 < sides[1] <= height:
                across, down = sides
                left, top = random.randint(0, width - across), random.randint(0, height - down)
                break
        flip = random.choice(["", ",hflip"])
    return f"crop={across}:{down}:{left}:{top},scale=224:224:flags=bilinear,format=rgb24{flip}"


def spdl(root: Path, work: str, workers: int, endless: bool) -> Iterator[Any]:
    """As its guide advises: threads, FFmpeg's decoder and filters, and no tensor before the batch is whole.

    Its photos stay channels-last in memory, so it is spared the transposition.
    """
    from spdl import io
    from spdl.pipeline import PipelineBuilder

    torch.set_num_threads(1)  # The pipeline's own threads fill the cores.
    scale, shift = (torch.from_numpy(each).float().repeat(224, 224, 1) for each in (1 / STD, -MEAN / STD))

    def decode(path: str) -> Any:
        packets = io.demux_image(path)
        return io.decode_packets(packets, filter_desc=spdl_filters(work, packets.codec.width, packets.codec.height))

    def load(samples: list[tuple[str, int]]) -> Any:
        images = io.to_torch(io.convert_frames([decode(path) for path, _ in samples])).float()
        torch.addcmul(shift, images, scale, out=images)
        return images.permute(0, 3, 1, 2), torch.tensor([label for _, label in samples])

    source = PipelineBuilder().add_source(shuffled_files(root) * (LAPS if endless else 1))
    builder = source.aggregate(BATCH_SIZE).pipe(load, concurrency=workers).add_sink(3)
    pipeline = builder.build(num_threads=workers, max_failures=0)
    with pipeline.auto_stop():
        yield from pipeline


def write_webdataset(root: Path, work: str, target: Path) -> None:
    import webdataset as wds

    files, shards = shuffled_files(root), 4 * steady.CORES
    for shard in range(shards):
        with wds.TarWriter(str(target / f"{shard:04}.tar")) as tar:
            for path, label in files[shard::shards]:
                tar.write({"__key__": Path(path).stem, "jpg": Path(path).read_bytes(), "cls": label})


def webdataset(root: Path, work: str, workers: int, endless: bool) -> Any:
    """With torchvision's decoder, which is faster than its default, Pillow, and with batches made in the workers."""
    import webdataset as wds

    transform = loaders.tensor_transform(work)
    shards = sorted(str(path) for path in converted(root, "webdataset").glob("*.tar"))
    data = (
        wds.WebDataset(shards, resampled=endless, shardshuffle=False)
        .shuffle(1000)
        .to_tuple("jpg", "cls")
        .map_tuple(lambda jpeg: transform(loaders.decode_jpeg(torch.frombuffer(jpeg, dtype=torch.uint8))), int)
    )
    return wds.WebLoader(data, batch_size=BATCH_SIZE, num_workers=workers, persistent_workers=True)


def write_litdata(root: Path, work: str, target: Path) -> None:
    """The files' own bytes, as JPEGs that litdata decodes itself."""
    from litdata.streaming import Cache
    from PIL import Image

    cache = Cache(str(target), chunk_bytes="64MB")
    for index, (path, label) in enumerate(shuffled_files(root)):
        with Image.open(path) as image:
            cache[index] = (image, label)
    cache.done()
    cache.merge()


def litdata(root: Path, work: str, workers: int, endless: bool) -> Any:
    """Its epochs are real ones; with 4,000 files on two cores the first outlasts the measurement."""
    from litdata import StreamingDataLoader, StreamingDataset

    transform = loaders.tensor_transform(work)
    data = StreamingDataset(
        str(converted(root, "litdata")),
        shuffle=True,
        drop_last=False,
        transform=lambda sample: (transform(sample[0].expand(3, -1, -1)), sample[1]),
    )
    return StreamingDataLoader(data, batch_size=BATCH_SIZE, num_workers=workers, persistent_workers=True)
