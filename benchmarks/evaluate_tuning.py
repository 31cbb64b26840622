"""Whether the default ranking's gain over random holds when ResNet-18 is fine-tuned on 30 % of CUB."""

from common import parser, print_header, print_row
from quality_sets import own_cub

import dataselect


def main():
    arguments = parser(__doc__)
    arguments.add_argument("--image-size", type=int, default=224)
    arguments.add_argument("--epochs", type=int, default=10)
    options = arguments.parse_args()
    keep = dataselect.rank(own_cub(options.data, options.work / "cub-clean"), ratio=0.3, work=options.work)
    shared = {
        "model": "resnet18",
        "image_size": options.image_size,
        "seeds": options.seeds,
        "whole_pool": False,
    }
    print_header("balanced accuracy", "`rank`", "random", "gain")
    for name, training in (("probe", {}), ("fine-tuned", {"train": "all", "epochs": options.epochs})):
        outcome = dataselect.evaluate(
            keep.manifest, test=options.data / "cub/test-*", **shared, **training, work=options.work
        )
        (found,) = outcome.summary["evaluation"]["manifests"]
        print_row(
            name,
            *(found[arm]["metrics"]["balanced"] for arm in ("subset", "random")),
            found["gain"]["balanced"],
        )


if __name__ == "__main__":
    main()
