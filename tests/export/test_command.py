import re

FACTORY = """
import torch

class Mean(torch.nn.Module):
    def forward(self, x):
        return x / len(x)

def build():
    return Mean(), torch.ones(2, 3)
"""


def test_a_failed_check_exits_non_zero_and_writes_nothing(upwell_here, tmp_path, monkeypatch):
    (tmp_path / "net.py").write_text(FACTORY)
    monkeypatch.chdir(tmp_path)
    result = upwell_here("export", "net.py:build", "--method=trace", "--name=net", "--repository=models")
    assert result.returncode == 1
    assert re.match(r"upwell export: The export differs .* max difference .* MSE .* cosine", result.stderr)
    assert not (tmp_path / "models").exists()
