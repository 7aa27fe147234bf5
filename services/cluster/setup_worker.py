"""The clusters that Paceline starts run this script in place of Ray's own of the same name.

That one imports all of Ray, which adds 0.4 s to every actor's start, and then replaces itself by the worker.
Our actors' runtime environments are only variables. Anything more is left to Ray's script.
"""

import argparse
import json
import os
import runpy
import shlex


def main() -> None:
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--serialized-runtime-env-context", dest="context", default="{}")
    parser.add_argument("--language")
    options, worker = parser.parse_known_args()
    context = json.loads(options.context)
    variables, python = context.pop("env_vars", {}), context.pop("py_executable", None)
    has_references = "$" in options.context  # Ray expands them.
    if options.language == "PYTHON" and python and not has_references and not any(context.values()):
        command = [*shlex.split(python), *worker]
        os.execvpe(command[0], command, os.environ | variables)
    runpy.run_module("ray._private.workers.setup_worker", run_name="__main__")


if __name__ == "__main__":
    main()
