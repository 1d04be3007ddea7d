"""Run benchmarks. Each public module of this package that defines `run(quick)` is one."""

import argparse
import ast
import importlib
import sys
import traceback
from pathlib import Path

from . import _harness


def find() -> dict[str, str]:
    """Names and summaries, read without importing, so that one broken benchmark does not stop the others."""
    found = {}
    for path in sorted(Path(__file__).parent.glob("[a-z]*.py")):
        module = ast.parse(path.read_text())
        if any(isinstance(node, ast.FunctionDef) and node.name == "run" for node in module.body):
            found[path.stem] = (ast.get_docstring(module) or "").partition("\n")[0]
    return found


def main() -> int:
    known = find()
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description="Exits 1 if a benchmark fails or, at full size, misses a target.",
        epilog="benchmarks:\n" + "\n".join(f"  {name:22}{summary}" for name, summary in known.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("names", nargs="*", metavar="NAME", help="default: all")
    parser.add_argument("--quick", action="store_true", help="small sizes, to try them out; targets do not apply")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.names if name not in known]:
        parser.error(f"no benchmark named {', '.join(unknown)}; there are {', '.join(known)}")

    print(_harness.hardware(), flush=True)
    problems = []
    for name in arguments.names or known:
        print(f"\n{name}: {known[name]}", flush=True)
        _harness.missed.clear()
        try:
            importlib.import_module(f"{__package__}.{name}").run(arguments.quick)
        except Exception:
            traceback.print_exc()
            problems.append(f"{name}: failed")
        if not arguments.quick:
            problems += [f"{name}: missed the target for {label}" for label in _harness.missed]
    if problems:
        print("", *problems, sep="\n")
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main())
