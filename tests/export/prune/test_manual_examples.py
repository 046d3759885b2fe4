import re
from pathlib import Path

import pytest


@pytest.mark.parametrize(
    ("page", "printed", "left"),
    [("guides/prune.md", "Parameters: 6,218 -> 3,114;", ["models"]), ("guides/distill.md", "", [])],
)
def test_the_python_examples_run(page, printed, left, tmp_path, monkeypatch, capsys):
    text = (Path(__file__).parents[3] / "docs" / page).read_text()
    (code,) = re.findall(r"```python\n(.*?)```", text, re.DOTALL)
    monkeypatch.chdir(tmp_path)
    exec(code, {})
    assert capsys.readouterr().out.startswith(printed)
    assert [path.name for path in tmp_path.iterdir()] == left
