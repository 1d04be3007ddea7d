from tests.support.docs import define, examples


async def test_the_example_in_the_manual_passes(tmp_path, monkeypatch):
    names = define(examples("testing.md")[0])
    (example,) = [value for name, value in names.items() if name.startswith("test_")]
    await example(tmp_path, monkeypatch)
