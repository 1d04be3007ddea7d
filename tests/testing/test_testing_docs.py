import re
from pathlib import Path


async def test_the_example_in_the_manual_passes(tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs" / "testing.md").read_text()
    names = {}
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], names)
    (example,) = [value for name, value in names.items() if name.startswith("test_")]
    await example(tmp_path, monkeypatch)
