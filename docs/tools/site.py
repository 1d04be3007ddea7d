"""`python -m docs.tools.site` builds the manual in site/, with Zensical.

It is given a copy of docs/ with the references, the README and the files that pages link to.
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import yaml

from . import reference

ROOT = Path(__file__).parents[2]
DOCS = ROOT / "docs"
SITE = ROOT / "site"

_LINK = re.compile(r"```.*?```|`[^`\n]*`|\]\((?![a-z]+:|#)([^)\s#]+)", re.DOTALL)


def main() -> None:
    references = {page.path: page for page in reference.pages()}
    files = _linked_files() | {path: page.text.encode() for path, page in references.items()}
    listing = "".join(f"- [{page.title}]({path})\n" for path, page in references.items())
    files["reference.md"] += f"\n{listing}".encode()

    config = yaml.safe_load(Path(__file__).with_name("site.yaml").read_text())
    sections = {title: places for section in config["nav"] for title, places in section.items()}
    sections["Reference"] += references
    for place in sorted(map(_place, DOCS.rglob("*.md"))):
        if not any(place in places for places in sections.values()):
            sections["Start" if "tutorial" in place else "About"].append(place)

    with tempfile.TemporaryDirectory() as directory:
        for place, content in files.items():
            path = Path(directory, "docs", place)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
        Path(directory, "mkdocs.yml").write_text(yaml.safe_dump(config))
        # So that mkdocstrings reads this checkout.
        env = os.environ | {"PYTHONPATH": str(ROOT)}
        built = subprocess.run([sys.executable, "-m", "zensical", "build", "--strict"], cwd=directory, env=env)
        if built.returncode:
            sys.exit(built.returncode)
        shutil.rmtree(SITE, ignore_errors=True)
        shutil.move(Path(directory, "site"), SITE)
    print(SITE / "index.html")


def _linked_files() -> dict[str, bytes]:
    files = {}
    pages = (path for path in DOCS.rglob("*") if path.is_file() and not path.is_relative_to(DOCS / "tools"))
    waiting = [ROOT / "README.md", *pages]
    for path in waiting:  # it grows with what the pages link to
        if (place := _place(path)).endswith(".md"):
            files[place] = _LINK.sub(lambda link, page=path: _relinked(link, page, waiting), _markdown(path)).encode()
        else:
            files[place] = path.read_bytes()
    return files


def _place(path: Path) -> str:
    """Where a file or folder of the repository is in the site."""
    if path == ROOT / "README.md":
        return "index.md"
    if path.is_relative_to(DOCS) and path.is_file():
        return path.relative_to(DOCS).as_posix()
    is_shown_as_it_is = path.suffix in (".md", ".png", ".svg")
    return "files/" + path.relative_to(ROOT).as_posix().lstrip(".") + ("" if is_shown_as_it_is else ".md")


def _markdown(path: Path) -> str:
    if path.suffix == ".md":
        return path.read_text()
    if path.is_dir():
        names = sorted(each.name for each in path.iterdir() if not each.name.startswith((".", "__")))
        body = "".join(f"- [{name}]({path.name}/{name})\n" for name in names)
    else:
        body = f"````{path.suffix[1:]}\n{path.read_text()}\n````"
    return f"---\nsearch:\n  exclude: true\n---\n# {path.relative_to(ROOT)}\n\n{body}"


def _relinked(link: re.Match[str], page: Path, waiting: list[Path]) -> str:
    """A link to nothing is left for Zensical to refuse."""
    if not link[1] or not (target := (page.parent / link[1]).resolve()).exists():
        return link[0]
    if target not in waiting:
        waiting.append(target)
    return "](" + os.path.relpath(_place(target), Path(_place(page)).parent)


if __name__ == "__main__":
    main()
