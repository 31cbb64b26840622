"""Running the scripts of docs/recipes.md in a real shell, with tiny models in place of the default ones."""

import json
import os
import re
import socketserver
import subprocess
import sys
import threading
from functools import partial
from pathlib import Path

from pool_files import put
from processes import Process

PAGE = Path(__file__).parents[1] / "docs" / "recipes.md"

# To save importing torch each time, `dataselect` hands its arguments to a process that the test forks.
DATASELECT = """\
import json, os, socket, sys
arguments = [sys.stdin.readline().strip() if word == "-" else word for word in sys.argv[1:]]
with socket.create_connection(("127.0.0.1", int(os.environ["RECIPE_PORT"]))) as test:
    test.sendall(json.dumps(arguments).encode() + b"\\n")
    code, out, err = json.load(test.makefile())
sys.stdout.write(out), sys.stderr.write(err), sys.exit(code)
"""
STAND_INS = """
ray() { :; }
torchrun() { printf '%s\\n' "$@" > torchrun.txt; }
sbatch() {
    local tasks=0
    while [ "$1" != --wrap ]; do
        if [ "$1" = --array ]; then tasks=$(seq ${2/-/ }); fi
        shift
    done
    for task in $tasks; do SLURM_ARRAY_TASK_ID=$task sh -c "$2" >&2 || return; done
    echo 1
}
"""


def scripts(title):
    section = PAGE.read_text(encoding="utf-8").split(f"\n## {title}\n")[1].split("\n## ")[0]
    return re.findall(r"```sh\n(.*?)```", section, re.DOTALL)


def use_models(models):
    from dataselect.model_names import ALIASES

    ALIASES.update(models)


def run_script(script, folder, models):
    """`models` maps the default models' names to folders."""

    class Handler(socketserver.StreamRequestHandler):
        def handle(self):
            arguments, saving = json.loads(self.rfile.readline()), {"DATASELECT_CHECKPOINT_SECONDS": "120"}
            done = Process(folder, *arguments, setup=partial(use_models, models), env=saving).wait(0, 1, 2)
            self.wfile.write(json.dumps([done.code, done.stdout, done.stderr]).encode())

    put(folder / "bin" / "dataselect", f"#!{sys.executable} -S\n{DATASELECT}").chmod(0o755)
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        settings = {
            "PATH": f"{folder / 'bin'}:{os.environ['PATH']}",
            "RECIPE_PORT": str(server.server_address[1]),
        }
        shell = ["bash", "-e", "-o", "pipefail", "-c", STAND_INS + script]
        done = subprocess.run(shell, cwd=folder, env=os.environ | settings, capture_output=True, text=True)
        server.shutdown()
    assert done.returncode == 0, done.stderr
    return done
