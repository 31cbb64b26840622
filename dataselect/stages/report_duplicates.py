"""The groups of near-copies that the pool's last `filter --dedup` found, and what a subset keeps of them."""

import numpy as np

from dataselect.manifests.columns import to_numpy
from dataselect.reporting.content import Content, Duplicates
from dataselect.stages.duplicates import last_duplicates
from dataselect.stages.report_gallery import Gallery
from dataselect.stages.report_subset import Subset, locate

GROUPS = 5
MEMBERS = 6


def add_duplicates(content: Content, subset: Subset, gallery: Gallery) -> None:
    if (table := last_duplicates(subset.run)) is None:
        content.absent["Duplicates"] = "No filter --dedup has looked at the pool as it is now."
        return
    rows = locate(subset.run, table) if len(table) else np.arange(0)
    groups = np.unique(to_numpy(table["group"])[rows >= 0], return_inverse=True)[1]
    rows = rows[rows >= 0]
    sizes, kept = np.bincount(groups), subset.kept[rows]
    largest = []
    for group in np.argsort(-sizes, kind="stable")[:GROUPS]:
        members = rows[groups == group]
        members = members[np.argsort(~subset.kept[members], kind="stable")][:MEMBERS]
        largest.append((int(sizes[group]), [gallery.card(row, tag=subset.fate(row)) for row in members]))
    spare = int(kept.sum()) - len(np.unique(groups[kept]))
    content.duplicates = Duplicates(len(sizes), len(rows) - len(sizes), spare, largest)
