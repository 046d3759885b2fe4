import subprocess

import pytest

from tests.support.serving import UPWELL


@pytest.mark.parametrize(("command", "switch"), [([], "--version"), (["serve"], "--no-gateway")])
def test_a_switch_shows_no_value(command, switch):
    shown = subprocess.check_output([*UPWELL, *command, "--help"], text=True, timeout=120)
    assert switch in shown and "bool" not in shown.lower()
