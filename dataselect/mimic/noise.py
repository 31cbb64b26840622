"""How labels go wrong, and the fit of that model to the labels a pool has.

The true class follows softmax(Σ mix · experts + log prior). The given label is then replaced at random
with probability `uniform`, or else redrawn from the pool's confusion matrix with probability `confused`.
"""

from dataclasses import dataclass, replace

import numpy as np
import torch
import torch.nn.functional as F
from scipy.optimize import minimize
from torch import Tensor

CLEAREST = 0.2  # the share of samples, by the experts' confidence, on which noise is checked
CLEAN_PRIOR = 3  # imagined right labels, which settle a flat likelihood in favour of keeping
SYSTEMATIC_GAIN = 0.05  # nats per sample that only a real mix-up of classes gains
MISFIT = 0.07  # the random noise that experts find in a clean pool, as a share of their own doubt
SLIGHT = 0.05  # a share of the clearest samples too small to hide another kind of fit
HIDDEN_MISTAKES = 3.0  # people's mistakes in all, per mistake that the fit can see
CRISPNESS = 0.03  # the price of doubt, per nat: between classes that lie apart, disagreement is noise
MAX_RATE = 0.98


@dataclass(frozen=True)
class Evidence:
    """What is known about some samples, apart from the fitted model."""

    experts: Tensor  # [experts, samples, classes] logits
    log_prior: Tensor  # [classes]
    labels: Tensor  # [samples]
    chance: Tensor  # [samples]: how often a random replacement gives this label
    confusion: Tensor  # [samples, classes]: P(this label | class), counted on the other samples

    def given(self, table: Tensor) -> Tensor:
        return table.gather(1, self.labels[:, None])[:, 0]


@dataclass(frozen=True)
class NoiseModel:
    mix: tuple[float, ...]
    uniform: float = 0.1
    confused: float = 0.0
    suspicion: float = 1.0  # multiplies the odds of a confusion

    def classes(self, evidence: Evidence) -> Tensor:
        """P(true class | embedding)."""
        logits = torch.tensordot(evidence.experts.new_tensor(self.mix), evidence.experts, 1)
        return logits.add_(evidence.log_prior).softmax(1)

    def transition(self, evidence: Evidence) -> Tensor:
        """P(given label | true class), [samples, classes]."""
        confused = (1 - self.uniform) * self.confused
        table = evidence.confusion * (confused * self.suspicion)
        right = (1 - self.uniform) - confused + confused * evidence.given(evidence.confusion)
        table.scatter_(1, evidence.labels[:, None], right[:, None])
        return table.add_(self.uniform * evidence.chance[:, None] + 1e-12)

    def joint(self, evidence: Evidence, classes: Tensor) -> Tensor:
        """P(true class, given label | embedding)."""
        return self.transition(evidence).mul_(classes)

    def posterior(self, evidence: Evidence) -> Tensor:
        """P(true class | embedding, given label)."""
        return F.normalize(self.joint(evidence, self.classes(evidence)), p=1, dim=1, eps=1e-30)


def _loss(values: np.ndarray, evidence: Evidence) -> tuple[float, np.ndarray]:
    """The labels' mean negative log-likelihood with both priors, and its gradient."""
    *mix, uniform, confused = values.tolist()
    model, count = NoiseModel(tuple(mix), uniform, confused), len(evidence.labels)
    classes = model.classes(evidence)
    joint = model.joint(evidence, classes)
    likelihood = joint.sum(1)
    kept, redrawn = evidence.given(classes), torch.linalg.vecdot(classes, evidence.confusion)
    surprise = torch.special.entr(classes)
    entropy = surprise.sum(1, keepdim=True)
    by_logit = (
        joint.div_(likelihood[:, None])
        .addcmul_(classes, CRISPNESS * entropy - 1)
        .sub_(surprise, alpha=CRISPNESS)
    )
    by_mix = evidence.experts.flatten(1) @ by_logit.flatten()
    by_uniform = ((evidence.chance - torch.lerp(kept, redrawn, confused)) / likelihood).sum()
    by_confused = (1 - uniform) * ((redrawn - kept) / likelihood).sum()
    total = (
        likelihood.log() - CRISPNESS * entropy[:, 0]
    ).cpu().double().sum().item() + CLEAN_PRIOR * np.log1p(-uniform)
    gradient = [*by_mix.tolist(), by_uniform.item() - CLEAN_PRIOR / (1 - uniform), by_confused.item()]
    return -total / count, -np.array(gradient) / count


def _fit(start: NoiseModel, evidence: Evidence, uniform: float, confused: float) -> tuple[NoiseModel, float]:
    """The likeliest model whose rates are within the two limits, and its loss."""
    scale = np.array([*[1.0] * len(start.mix), 0.05, 0.2])  # puts the parameters' curvatures on one footing
    upper = np.array([*[30.0] * len(start.mix), min(uniform, MAX_RATE), min(confused, MAX_RATE)])
    lower = np.array([*[0.0] * len(start.mix), 1e-5, 0.0])

    def scaled_loss(values: np.ndarray) -> tuple[float, np.ndarray]:
        loss, gradient = _loss(values * scale, evidence)
        return loss, gradient * scale

    first = np.clip([*start.mix, max(start.uniform, 0.01), start.confused], lower, upper) / scale
    bounds = list(zip(lower / scale, upper / scale, strict=True))
    found = minimize(scaled_loss, first, jac=True, bounds=bounds, options={"maxiter": 30, "ftol": 3e-5})
    *mix, uniform, confused = (found.x * scale).tolist()
    return NoiseModel(tuple(mix), uniform, confused), float(found.fun)


def _clear_mistakes(model: NoiseModel, evidence: Evidence, confusable: float) -> tuple[float, float]:
    """Among the clearest samples: at most this share is mislabelled, and at least this share confused."""
    confidence, predicted = model.classes(evidence).max(1)
    clearest = confidence.topk(max(1, int(CLEAREST * len(confidence)))).indices
    wrong = clearest[predicted[clearest] != evidence.labels[clearest]]
    as_confusion = evidence.confusion[wrong, predicted[wrong]] / confusable
    as_chance = evidence.chance[wrong] / (1 - evidence.chance.mean()).clamp(min=1e-3)
    share = 0.5
    for _ in range(30 if len(wrong) else 0):  # EM for the two kinds' proportions
        share = (
            (share * as_confusion / (share * as_confusion + (1 - share) * as_chance + 1e-12)).mean().item()
        )
    spread = len(wrong) ** 0.5
    return (len(wrong) + 2 * spread + 2) / len(clearest), max(share * len(wrong) - spread, 0) / len(clearest)


def _fit_plain(start: NoiseModel, evidence: Evidence) -> tuple[NoiseModel, float]:
    """Random replacements only. Unsure experts with no noise and sure ones with much are separate optima."""
    model, loss = _fit(start, evidence, 1.0, 0.0)
    if _clear_mistakes(model, evidence, 1.0)[0] < model.uniform + SLIGHT:
        return model, loss
    sure = NoiseModel(tuple(4 * weight for weight in model.mix), uniform=0.5)
    return min((model, loss), _fit(sure, evidence, 1.0, 0.0), key=lambda fit: fit[1])


def fit_noise(start: NoiseModel, evidence: Evidence, confusable: float, final: bool) -> NoiseModel:
    """Fit the model, admitting only the noise that the experts' own errors cannot pass for.

    `confusable` is the share of labels that a redraw from the confusion matrix changes. Similar classes fill
    that matrix in a clean pool too, so confusions must also show on the clearest samples, and come either
    with a large gain in likelihood or with labels that are plainly random. The second kind is left to the
    `final` fit: experts that were taught it would find more of it in every round.
    """
    plain, plain_loss = _fit_plain(start, evidence)
    mislabelled, confused = _clear_mistakes(plain, evidence, max(confusable, 1e-6))
    uniform_limit = mislabelled / max(1 - evidence.chance.mean().item(), 1e-3)
    plain = replace(plain, uniform=min(plain.uniform, uniform_limit))
    if confusable == 0 or confused <= (0 if final else SLIGHT):
        return plain
    model, loss = _fit(start, evidence, uniform_limit, HIDDEN_MISTAKES * confused / confusable)
    if plain_loss - loss > SYSTEMATIC_GAIN:
        return model
    if not final:
        return plain
    doubt = 1 - plain.classes(evidence).amax(1).mean().item()
    limit = 4 * max(plain.uniform - MISFIT * doubt, 0.0) / confusable
    if model.confused > limit:
        model, _ = _fit(plain, evidence, uniform_limit, limit)
    # People err most on the images that the experts are unsure of, where a mistake looks like doubt.
    return replace(model, suspicion=HIDDEN_MISTAKES)
