"""A device's results beside the CPU's, and its speed beside the usual ways.

    python benchmarks/gpu.py                          # every part, on the first GPU
    python benchmarks/gpu.py --device cpu --small     # only shows that the script runs

It makes its own inputs and a DINOv2-S with random weights, so it needs no data, no network, and none of
faiss, open_clip, webdataset, snorkel and DuckDB. It fails if the device disagrees with the CPU.
Without TorchCodec, JPEGs are decoded on the CPU.
"""

import argparse
import io
import json
import multiprocessing
import tarfile
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import timm
import torch
from common import Stopwatch, print_header, print_row
from PIL import Image
from torchvision import transforms

import dataselect
from dataselect.arrays import NoCheckpoint
from dataselect.backbones import Backbone
from dataselect.devices import fast_dtype
from dataselect.graph.approximate import recall
from dataselect.graph.build import build_graph
from dataselect.graph.settings import GraphSettings
from dataselect.model_names import DEFAULT_BACKBONE, ModelSpec
from dataselect.pixels import squares
from dataselect.progress import Silent
from dataselect.sae.model import Sae, Scaler
from dataselect.sae.settings import FULL_TOKENS, SaeSettings, plan_training
from dataselect.sae.trainer import Trainer
from dataselect.sae.training import initial_weights, train_sae
from dataselect.threads import usable_cores

CPU, CORES, SPEC = torch.device("cpu"), usable_cores(), ModelSpec.parse(DEFAULT_BACKBONE)


def clusters(rows, width, device):
    """float16 points around long-tailed centres, which themselves lie around fewer."""
    torch.manual_seed(0)
    centres = torch.randn(rows // 50 + 1, width, device=device)
    centres = centres[torch.randint(len(centres) // 30 + 1, (len(centres),))] + 0.7 * centres.flip(0)
    points = np.empty((rows, width), np.float16)
    for block in np.array_split(points, rows // 500_000 + 1):
        chosen = centres[(torch.rand(len(block), device=device) ** 2 * len(centres)).long()]
        block[:] = (chosen + 0.6 * torch.randn_like(chosen)).half().cpu().numpy()
    return points


def write_backbone(folder, small):
    torch.manual_seed(0)
    shape = {"img_size": SPEC.image_size, "depth": 1 if small else 12, "init_values": 1.0}
    model = timm.create_model(SPEC.full_name, num_classes=0, **shape)
    model.pretrained_cfg["input_size"] = (3, SPEC.image_size, SPEC.image_size)
    timm.models.save_for_hf(model, folder, model_args=shape, safe_serialization=True)
    return model.eval().requires_grad_(False)


def photos(count):
    """512-pixel JPEGs, as img2dataset stores them. They repeat, which no reader gains from."""
    random, made = np.random.default_rng(0), []
    for _ in range(min(count, 64)):
        coarse = Image.fromarray(random.integers(256, size=(64, 64, 3), dtype=np.uint8))
        coarse.resize((512, 512), Image.BICUBIC).save(file := io.BytesIO(), "JPEG", quality=90)
        made.append(file.getvalue())
    return [made[number % len(made)] for number in range(count)]


def seconds_each(step, count, device):
    """After as many steps again, to warm up and compile."""
    for _ in range(2):
        started = time.perf_counter()
        for _ in range(count):
            step()
        getattr(torch, device.type).synchronize()
    return (time.perf_counter() - started) / count


def agree(options, folder):
    device, cosine = options.device, partial(torch.nn.functional.cosine_similarity, dim=-1)
    write_backbone(folder, options.small)
    files, both = dict(enumerate(photos(16))), (CPU, device)
    pixels = [squares(files, len(files), SPEC.image_size, each)[0].cpu() for each in both]
    tokens = [Backbone.load(ModelSpec.parse(folder), each).look(pixels[0])[0].cpu() for each in both]
    bits, settings = tokens[0].view(torch.int16).numpy(), SaeSettings(latents=512, steps=40)
    trained = [train_sae(bits, settings, each, CORES, NoCheckpoint(), Silent()) for each in (*both, device)]
    concepts = [trained[0][0].to(each).concepts(tokens[0]).dense(range(len(files))) for each in both]
    points = clusters(2000, 384, CPU)
    graphs = [build_graph(points, None, GraphSettings(), each, CORES, Silent())[0] for each in both]
    errors = [metrics["normalised_mse"] for _, metrics in trained]
    figures = {
        "pixels, cosine": cosine(*(each.flatten(1) - 128.0 for each in pixels)).min(),
        "tokens, cosine": cosine(*(each.float() for each in tokens)).mean(),
        "concepts, cosine": cosine(*map(torch.from_numpy, concepts)).mean(),
        "training, ratio of errors": min(errors) / max(errors),
        "training again, same bytes": trained[1][0].to_bytes({}) == trained[2][0].to_bytes({}),
        "neighbours, recall": recall(graphs[1], graphs[0]).mean(),
    }
    print_header(*figures)
    print_row(*(f"{figure:.4f}" for figure in figures.values()))
    assert min(figures.values()) > 0.95, "the device disagrees with the CPU"


class Photos(list):
    """The usual script's data set."""

    steps = (transforms.Resize(224, Image.BICUBIC), transforms.CenterCrop(224), transforms.ToTensor())

    def __getitem__(self, index):
        return transforms.Compose(self.steps)(Image.open(io.BytesIO(super().__getitem__(index))))


@torch.inference_mode()
def usual_script(model, sae, images, batch, device):
    watch = Stopwatch(CORES * batch)
    loader = torch.utils.data.DataLoader(
        Photos(images), batch, num_workers=CORES, pin_memory=device.type == "cuda"
    )
    for pixels in loader:
        with torch.autocast(device.type, enabled=fast_dtype(device) == torch.bfloat16, dtype=torch.bfloat16):
            _, (tokens,) = model.forward_intermediates(pixels.to(device), indices=1, output_fmt="NLC")
            scores = torch.nn.functional.linear(tokens, sae.encoder, sae.bias).relu()
        top = scores.topk(sae.k, sorted=False)
        watch.advance(len(torch.zeros_like(scores).scatter_(-1, top.indices, top.values).amax(1).cpu()))
    return watch.rate


def write_shard(path, images):
    """As img2dataset does: three members to a sample, each with a PAX header."""
    with tarfile.open(path, "w") as tar:
        for number, image in enumerate(images):
            key = f"{path.stem}{number:04}"
            details = json.dumps({"key": key, "url": f"https://example.com/{key}.jpg", "width": 512})
            for field, data in {"jpg": image, "json": details.encode(), "txt": b"a caption"}.items():
                member = tarfile.TarInfo(f"{key}.{field}")
                member.size, member.mtime = len(data), 1.5
                tar.addfile(member, io.BytesIO(data))


def encode(options, folder):
    """Rates are taken once the pipelines are full. The usual script has its files in memory already."""
    device, (shards, count, batch) = options.device, (2, 32, 8) if options.small else (16, 10_000, 256)
    model, images = write_backbone(folder / "model", options.small).to(device), photos(count)
    paths = [folder / f"{shard:05}.tar" for shard in range(shards)]
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("fork")) as processes:
        list(processes.map(partial(write_shard, images=images), paths))
    shared, watch = {"work": folder / "work", "device": str(device)}, Stopwatch(count)
    dataselect.extract(paths, backbone=folder / "model", tokens=256 * batch, **shared)
    saved = dataselect.train_sae(latents=512 if options.small else 16_384, steps=10, **shared).path
    dataselect.encode(progress=watch, **shared)
    sae = Sae.from_bytes(Path(saved).read_bytes())[0].to(device)
    usual = usual_script(model, sae, 3 * images, batch, device)
    pixels = torch.randn(batch, 3, 224, 224, device=device, dtype=fast_dtype(device))
    compiled = torch.inference_mode()(torch.compile(model.to(pixels.dtype), disable=options.small))
    bare = batch / seconds_each(lambda: compiled(pixels), count // batch, device)
    print_header("encode, images/s", "usual script", "compiled backbone", "× usual", "% of compiled")
    print_row(watch.rate, usual, bare, watch.rate / usual, 100 * watch.rate / bare)


def train(options, folder):
    """At the paper's size. The dense step has neither the Matryoshka loss nor AuxK, which favours it."""
    device, settings, schedule = options.device, SaeSettings(), plan_training(SaeSettings(), FULL_TOKENS)
    schedule = replace(schedule, latents=512, batch=512) if options.small else schedule
    tokens = torch.from_numpy(clusters(schedule.batch, 768, CPU)).bfloat16()
    scaler = Scaler.fit(tokens)
    weights = initial_weights(scaler.apply(tokens), settings, schedule.latents, np.random.default_rng(0))
    dense = [each.to(device, copy=True).requires_grad_() for each in weights]
    optimiser, x = torch.optim.Adam(dense, fused=True), scaler.apply(tokens).to(device)

    def dense_step():
        with torch.autocast(device.type, enabled=fast_dtype(device) == torch.bfloat16, dtype=torch.bfloat16):
            scores = torch.nn.functional.linear(x, *dense[:2]).relu()
            top = scores.topk(settings.k, sorted=False)
            decoded = torch.zeros_like(scores).scatter(1, top.indices, top.values) @ dense[2]
        optimiser.zero_grad()
        (decoded - x).square().mean().backward()
        optimiser.step()

    trainer = Trainer(settings, schedule, scaler.to(device), weights.to(device), CORES)
    tokens = tokens.to(device)
    ours = seconds_each(torch.no_grad()(lambda: trainer.advance(tokens)), 10, device)
    theirs = seconds_each(dense_step, 10, device)
    print_header("train-sae, ms a step", "dense torch", "ratio")
    print_row(1000 * ours, 1000 * theirs, theirs / ours)


def graph(options, folder):
    points = clusters(13_000 if options.small else 12_000_000, 384, options.device)
    started = time.perf_counter()
    _, facts = build_graph(points, None, GraphSettings(), options.device, CORES, Silent())
    print_header("graph, rows", "seconds", "recall")
    print_row(f"{len(points):,}", time.perf_counter() - started, f"{facts['recall']:.3f}")


def main():
    parts = {part.__name__: part for part in (agree, encode, train, graph)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--device", type=torch.device, default="cuda:0")
    parser.add_argument("--small", action="store_true")
    options = parser.parse_args()
    for name in options.only:
        with tempfile.TemporaryDirectory() as folder:
            parts[name](options, Path(folder))


if __name__ == "__main__":
    main()
