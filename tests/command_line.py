"""Running the `tokenloom` command. As a script, it runs many command lines for the price of one start."""

import json
import subprocess
import sys
from contextlib import redirect_stderr, redirect_stdout
from io import StringIO
from typing import NamedTuple

import yaml

from tokenloom.tools.cli import main


class Result(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


def run(*words):
    """In this process."""
    with redirect_stdout(StringIO()) as out, redirect_stderr(StringIO()) as err:
        code = main(list(map(str, words)))
    return Result(code, out.getvalue(), err.getvalue())


def run_process(*words, **settings):
    """As a user does."""
    command = [sys.executable, "-m", "tokenloom.tools", *map(str, words)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300, **settings)
    return Result(done.returncode, done.stdout, done.stderr)


def run_in_one_process(lines):
    """Takes the words of each command line by any key, and gives the results by those keys."""
    given = json.dumps([list(map(str, words)) for words in lines.values()])
    done = subprocess.run([sys.executable, __file__], input=given, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr
    return {key: Result(*result) for key, result in zip(lines, json.loads(done.stdout), strict=True)}


def write_recipe(path, **options):
    path.write_text(yaml.safe_dump(json.loads(json.dumps(options, default=str)), sort_keys=False))
    return path


if __name__ == "__main__":
    print(json.dumps([run(*words) for words in json.load(sys.stdin)]))
