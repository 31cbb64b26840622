"""`encode` beside the usual script and the bare backbone, then the whole job and the commands that follow it.

The usual script is timm in float32, a DataLoader over webdataset, and a dense SAE. The bare backbone is
timm's model on images that are already tensors, in the fastest of several set-ups. The three take turns,
and a rate is counted from the first batch to the last, so that it leaves out loading the model.

`--only clip` sets `encode` with CLIP beside clip-retrieval, which pins older libraries. Install it in an
environment of its own, and give its command as --clip-retrieval.
"""

import io
import json
import resource
import statistics
import subprocess
import sys
import tarfile
import tempfile
import time
from pathlib import Path

import timm
import torch
import webdataset
from common import Stopwatch, parser, print_header, print_row
from quality_sets import own_cub
from torchvision import transforms

import dataselect
from dataselect.devices import fast_dtype, torch_threads
from dataselect.model_names import DEFAULT_BACKBONE, ModelSpec
from dataselect.sae.model import Sae
from dataselect.threads import ordered_map, usable_cores

SPEC, CORES = ModelSpec.parse(DEFAULT_BACKBONE), usable_cores()
COMMAND = [sys.executable, "-m", "dataselect_cli"]


def load_model(dtype):
    model = timm.create_model(SPEC.full_name, pretrained=True, num_classes=0, img_size=SPEC.image_size)
    return model.eval().requires_grad_(False).to(dtype)


def first_samples(tar, count, target):
    with tarfile.open(tar) as whole, tarfile.open(target, "w") as part:
        for member in whole:
            count -= member.name.endswith(".jpg")
            if count < 0:
                break
            part.addfile(member, io.BytesIO(whole.extractfile(member).read()))
    return target


def usual_script(tar, sae):
    model, watch = load_model(torch.float32), Stopwatch(32)
    config = model.pretrained_cfg
    transform = transforms.Compose(
        [
            transforms.Resize(SPEC.image_size, transforms.InterpolationMode.BICUBIC),
            transforms.CenterCrop(SPEC.image_size),
            transforms.ToTensor(),
            transforms.Normalize(config["mean"], config["std"]),
        ]
    )
    images = webdataset.WebDataset(str(tar), shardshuffle=False).decode("pilrgb").to_tuple("jpg")
    with torch.inference_mode():
        for (batch,) in torch.utils.data.DataLoader(images.map_tuple(transform), 32, num_workers=1):
            _, (tokens,) = model.forward_intermediates(batch, indices=1, norm=False, output_fmt="NLC")
            scores = torch.nn.functional.linear(sae.scaler.apply(tokens), sae.encoder, sae.bias).relu()
            top = scores.topk(sae.k, sorted=False)
            torch.zeros_like(scores).scatter_(-1, top.indices, top.values).amax(1)
            watch.advance(len(batch))
    return watch.rate


def bare_backbone(count):
    """The best of: one batch over all cores or a batch per core, with fused attention or without."""
    dtype = fast_dtype(torch.device("cpu"))
    model, rates = load_model(dtype), []
    for fused in (True, False):
        for block in model.blocks:
            block.attn.fused_attn = fused
        for batch, workers in ((4, CORES), (16, 1)):
            pixels, watch = torch.randn(batch, 3, SPEC.image_size, SPEC.image_size).to(dtype), Stopwatch(16)
            with torch_threads(CORES // workers):
                for _ in ordered_map(torch.inference_mode()(model), [pixels] * (count // batch), workers):
                    watch.advance(batch)
            rates.append(watch.rate)
    return max(rates)


def ours(tar, saved):
    watch = Stopwatch(16)
    with tempfile.TemporaryDirectory() as work:
        dataselect.train_sae(tar, saved=saved, work=work)
        dataselect.encode(work=work, progress=watch)
    return watch.rate


def clip_retrieval(command, tar):
    """By its own count of the time per batch, which leaves out loading and warming up."""
    model = "open_clip:" + ModelSpec.parse("clip-b32").full_name.replace(":", "/")
    options = [
        "--input_format=webdataset",
        "--enable_text=False",
        "--batch_size=64",
        "--num_prepro_workers=1",
    ]
    with tempfile.TemporaryDirectory() as output:
        subprocess.run(
            [command, "inference", tar, output, f"--clip_model={model}", *options],
            check=True,
            capture_output=True,
        )
        stats = json.loads(Path(output, "stats", "0.json").read_text())
    return stats["sample_count"] / stats["total_duration"]


def cub_sae(arguments, backbone):
    """The file of an SAE of the whole pool's size."""
    dataselect.extract(arguments.data / "cub" / "train-*", backbone=backbone, work=arguments.work)
    return dataselect.train_sae(work=arguments.work).path


def compare_clip(arguments):
    saved, tar = cub_sae(arguments, "clip-b32"), arguments.data / "cub" / "train-000.tar"
    rounds = [
        (ours(tar, saved), clip_retrieval(arguments.clip_retrieval, tar)) for _ in range(arguments.seeds)
    ]
    print_header("encode with CLIP, images/s", "clip-retrieval", "ratio")
    print_row(*zip(*rounds, strict=True), [mine / theirs for mine, theirs in rounds])


def compare_encoding(arguments, folder):
    """Returns the bare backbone's rate."""
    saved, tar = cub_sae(arguments, DEFAULT_BACKBONE), arguments.data / "cub" / "train-000.tar"
    sae = Sae.from_bytes(Path(saved).read_bytes())[0]
    short, long = (first_samples(tar, count, folder / f"{count}.tar") for count in (96, 256))
    rounds = [
        (ours(long, saved), usual_script(short, sae), bare_backbone(96)) for _ in range(arguments.seeds)
    ]
    mine, usual, bare = map(list, zip(*rounds, strict=True))
    print_header("encode, images/s", "usual script", "bare backbone", "× usual", "% of bare")
    print_row(mine, usual, bare, [a / b for a, b, _ in rounds], [100 * a / c for a, _, c in rounds])
    return statistics.mean(bare)


def seconds(*arguments):
    started = time.perf_counter()
    subprocess.run([*COMMAND, *map(str, arguments)], check=True, capture_output=True)
    return time.perf_counter() - started


def time_whole_job(data, bare, folder):
    work, keep = ("--work", folder / "work"), folder / "keep.parquet"
    pool = own_cub(data, folder / "pool")
    job = ("rank", pool, "--ratio", 0.3, "-o", keep, *work)
    cold = seconds(*job)
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024
    samples = dataselect.status(work=work[1]).summary["pools"][0]["samples"]
    print_header("from cold, s", "one bare pass, s", "ratio", "peak memory, GB")
    print_row(cold, samples / bare, f"{cold * bare / samples:.2f}", peak / 1e9)
    first_samples(data / "cub" / "test-000.tar", round(samples / 100), pool / "new.tar")
    night = seconds(*job)
    print_header("1 % more images, s", "% of the first run")
    print_row(night, 100 * night / cold)
    print_header("command", "ms")
    for command in (("rank", "--ratio", 0.1, "-o", keep, *work), ("status", *work), ("--help",)):
        print_row(
            " ".join(map(str, command[: 3 if "rank" in command else 1])),
            [1000 * seconds(*command) for _ in range(5)],
        )


def main():
    options = parser(__doc__)
    options.add_argument("--only", choices=["encode", "job", "clip"])
    options.add_argument("--clip-retrieval", default="clip-retrieval")
    arguments = options.parse_args()
    if arguments.only == "clip":
        return compare_clip(arguments)
    with tempfile.TemporaryDirectory() as folder:
        bare = bare_backbone(128) if arguments.only == "job" else compare_encoding(arguments, Path(folder))
        if arguments.only != "encode":
            time_whole_job(arguments.data, bare, Path(folder))


if __name__ == "__main__":
    main()
