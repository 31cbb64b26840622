"""Where a network fine-tuned on the subset looks, beside one fine-tuned on a random subset."""

from importlib.util import find_spec

import numpy as np

from dataselect.pool.images import decode
from dataselect.reporting.content import Content, Evidence
from dataselect.stages.catalog import Selection
from dataselect.stages.evaluate_results import Evaluation
from dataselect.stages.report_gallery import Gallery
from dataselect.stages.run import Run

SHOWN = 6
TITLE = "Finer-CAM maps"
KINDS = ("subset", "random")


def add_cams(
    content: Content, evidence: Evidence, evaluation: Evaluation, side: Run, scored: Selection
) -> None:
    if (evaluation.train, evaluation.task) != ("all", "classify"):
        content.absent[TITLE] = "They need a classifier from evaluate --train all."
        return
    if find_spec("pytorch_grad_cam") is None:
        content.absent[TITLE] = "They need the grad-cam package, which the extra `cam` installs."
        side.progress.say(f"No {TITLE}: `pip install grad-cam` adds them.")
        return
    from dataselect.stages.image_batches import image_files  # it imports torch

    places, gallery = _disputed(evaluation, side.seed), Gallery(side)
    shown, labels = scored.only(places), evaluation.labels[places]
    files = list(image_files(shown))
    try:
        maps = {kind: _maps(side, evaluation, kind, files, labels) for kind in KINDS}
    except NotImplementedError as error:
        content.absent[TITLE] = str(error)
        return
    answers, classes = {kind: evaluation.predictions(kind)[0, places] for kind in KINDS}, []
    for image, (row, label) in enumerate(zip(shown.rows, labels, strict=True)):
        evidence.cams.append(gallery.card(row, "test image"))
        classes.append(label)
        for kind in KINDS:
            classes.append(answers[kind][image])
            tag = "right" if classes[-1] == label else "wrong"
            evidence.cams.append(gallery.card(row, kind, tag=tag, heat=maps[kind][image]))
    gallery.develop()
    for card, index in zip(evidence.cams, classes, strict=True):  # the test set may lack the pool's names
        card.label = evaluation.classes[index]


def _disputed(evaluation: Evaluation, seed: int) -> np.ndarray:
    """Drawn at random from the images that one model has right and one wrong, whichever way round."""
    own, other = (evaluation.right(kind)[0] for kind in KINDS)
    order = np.random.default_rng(seed).permutation(len(own))
    return np.sort(order[np.argsort((own == other)[order], kind="stable")[:SHOWN]])


def _maps(side: Run, evaluation: Evaluation, kind: str, files: list[bytes], labels: np.ndarray) -> np.ndarray:
    import torch

    from dataselect.backbones import normalise
    from dataselect.reporting.finer_cam import finer_cam

    device = side.devices()[0]
    network = evaluation.network(kind).to(device)
    images = torch.from_numpy(np.stack([decode(file, network.tower.size) for file in files]))
    with torch.enable_grad():
        return finer_cam(network, network.body, normalise(network.tower, images.to(device)), labels)
