import re
import subprocess
import sys

FACTORY = """
import torch

class Mean(torch.nn.Module):
    def forward(self, x):
        return x / len(x)

def build():
    return Mean(), torch.ones(2, 3)
"""


def test_a_failed_check_exits_non_zero_and_writes_nothing(tmp_path):
    (tmp_path / "net.py").write_text(FACTORY)
    command = [sys.executable, "-m", "upwell_server", "export", "net.py:build", "--method", "trace"]
    options = ["--name", "net", "--repository", "models"]
    result = subprocess.run(command + options, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 1
    assert re.match(r"upwell export: The export differs .* max difference .* MSE .* cosine", result.stderr)
    assert not (tmp_path / "models").exists()
