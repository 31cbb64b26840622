"""`dataselect clean`."""

from typing import Annotated, Any

import dataselect
from dataselect_cli.shared import command, option
from dataselect_cli.terminal import printable


def _render(outcome: "dataselect.Outcome") -> None:
    from dataselect.work.plan import size_in_words

    freed = outcome.summary["freed"]
    for kind, size in sorted(freed.items(), key=lambda item: -item[1]):
        print(f"  {kind:<20} {size_in_words(size):>9}")
    verb = "Would free" if outcome.summary["dry_run"] else "Freed"
    total = f"{verb} {size_in_words(sum(freed.values()))}" if freed else "Nothing to delete"
    print(printable(f"{total} in {outcome.path}."))


@command(shared=("work",), render=_render)
def clean(
    tokens: Annotated[
        bool, option("--tokens", help="Also the patch tokens, which only train-sae needs.")
    ] = False,
    everything: Annotated[bool, option("--all", help="Every result, and the remembered settings.")] = False,
    preview: Annotated[bool, option("--dry-run", help="Print what would be deleted, and stop.")] = False,
    **options: Any,
) -> "dataselect.Outcome":
    """Free disk: delete the results that no stage's last run uses."""
    return dataselect.clean(tokens=tokens, everything=everything, dry_run=preview, **options)
