"""A job's process: `python -m tokenloom.tools.benchmarks.job module:function ARGUMENTS_AS_JSON RESULT_FILE`."""

import json
import sys
from importlib import import_module
from pathlib import Path
from typing import Any


def call(target: str, arguments: dict[str, Any]) -> Any:
    """The module is imported first, so no job's clock includes its imports."""
    module, function = target.split(":")
    return getattr(import_module(f"{__package__}.{module}"), function)(**arguments)


if __name__ == "__main__":
    Path(sys.argv[3]).write_text(json.dumps(call(sys.argv[1], json.loads(sys.argv[2]))))
