"""The examples of docs/mimic.md and docs/filter.md, run as they are printed."""

import re
from pathlib import Path

import pyarrow as pa
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from dataselect.manifests.where import Where

DOCS = Path(__file__).parents[1] / "docs"


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.LayerNorm(16), nn.Linear(16, 4)

    def forward(self, inputs):
        return self.head(self.body(inputs))


def test_the_own_loop_learns_through_wrong_labels_and_scores_them_low():
    (example,) = re.findall(r"```python\n(.*?)```", (DOCS / "mimic.md").read_text(encoding="utf-8"), re.S)
    exec(example, names := {})
    torch.manual_seed(0)
    rows, centres, model, reference = torch.arange(400), torch.randn(4, 16), Model(), Model()
    truth, wrong = rows % 4, rows % 10 < 3
    inputs = centres[truth] + 0.5 * torch.randn(400, 16)
    reference.head.weight.data = centres
    loader = DataLoader(TensorDataset(rows, inputs, (truth + wrong) % 4), batch_size=32, shuffle=True)
    scores = names["train"](model, reference, loader)
    assert scores[wrong].quantile(0.95) < scores[~wrong].quantile(0.05)
    assert (model(inputs).argmax(1) == truth).float().mean() > 0.95


def test_the_conditions_keep_what_they_say():
    table = (DOCS / "filter.md").read_text(encoding="utf-8").split("| to keep |")[1].split("\n\n")[0]
    columns = {
        "width": [100, 300, 900, 400],
        "height": [100, 300, 200, 400],
        "caption": ["a dog", "a red dog", "dog", "a dog"],
        "clip_score": [0.1, 0.4, 0.2, 0.3],
        "mimic_score": [0.0, 1.0, 2.0, 3.0],
        "label": [0, 0, 1, 1],
        "punsafe": [0.9, None, 0.1, 0.6],
    }
    kept = [
        Where.parse(text).evaluate(pa.table(columns)).passed.nonzero()[0].tolist()
        for text in re.findall(r"\| `(.+)` \|", table.partition("\n")[2])
    ]
    assert kept == [[1, 3], [1], [1], [0, 1, 2, 3], [0, 1, 2, 3], [2, 3], [1, 2]]
