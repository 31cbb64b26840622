"""Prints the command reference from the CLI's own definitions. `make docs` saves it as commands.md."""

import typer

from dataselect_cli.main import app

SHARED_PANELS = ("Pool", "Run")
INTRODUCTION = """\
# Commands

Written by `make docs` from the command line's definitions.

stdout carries one line, the path of the result, and `-` in a manifest's place reads such a line from stdin.
Progress and messages go to stderr. `dataselect --install-completion` sets up the shell.

| exit code | meaning |
|---|---|
| 0 | Done |
| 1 | Failed, with one sentence that says why. `--debug` adds the traceback |
| 2 | Wrong usage |
| 130, 143 | Interrupted by SIGINT or SIGTERM. The same command carries on |

Every command is also a function, with `_` for `-`. It returns an `Outcome` with the result's `path`, the
`summary` that `--json` prints and, if there is one, the `manifest`. It raises `DataselectError`, and prints
nothing unless it is given a `progress`.

```python
import dataselect

outcome = dataselect.rank("shards/*.tar", ratio=0.3, output="keep.parquet")
print(outcome.summary["kept"], outcome.manifest.table["key"][:5])
```

Keywords are named as the options are, but for `output` (`-o`), `saved` (`--from`), `everything` (`--all`),
`per_class=False` and `normalize_similarities=False`. `min_age` is in seconds."""


def spelling(parameter):
    if parameter.param_type_name == "argument":
        return parameter.metavar or parameter.name.upper()
    names = ", ".join(name for name in (*parameter.opts, *parameter.secondary_opts) if name.strip())
    return names if parameter.is_flag else f"{names} {parameter.metavar or parameter.name.upper()}"


def table(parameters, *extra):
    header = ["option", "meaning", *(["commands"] if extra else [])]
    rows = [[f"`{spelling(each)}`", each.help or "", *(cell(each) for cell in extra)] for each in parameters]
    lines = [" | ".join(cell.replace("|", r"\|") for cell in row) for row in (header, *rows)]
    return "\n".join([f"| {lines[0]} |", "|---" * len(header) + "|", *(f"| {line} |" for line in lines[1:])])


def reference():
    commands = typer.main.get_command(app).commands
    shared, takers, parts = {}, {}, [INTRODUCTION]
    for name, command in commands.items():
        own = [each for each in command.params if each.rich_help_panel not in SHARED_PANELS]
        parts += [f"## `{name}`", command.help, *([table(own)] if own else [])]
        for each in command.params:
            if each not in own:
                shared.setdefault(each.name, each)
                takers.setdefault(each.name, []).append(name)

    def taken_by(parameter):
        having = takers[parameter.name]
        lacking = [name for name in commands if name not in having]
        if len(having) <= len(lacking):
            return ", ".join(having)
        return f"all but {', '.join(lacking)}" if lacking else "all"

    return "\n\n".join([*parts, "## Shared options", table(shared.values(), taken_by)])


if __name__ == "__main__":
    print(reference())
