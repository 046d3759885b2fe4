"""A script that downloads what some LLMs need, given their settings as JSON. If that fails, it prints why.

Otherwise it prints each one's size and each adapter's base. It is a process of its own because a download's
threads cannot be interrupted, and Ctrl-C must not wait.
"""

import json
import sys
from pathlib import Path

from upwell_engine.checkpoints.adapter_files import fetch_adapter, fetch_model, read_config
from upwell_engine.checkpoints.files import fetch_checkpoint
from upwell_engine.checkpoints.gguf import names
from upwell_engine.errors import EngineError
from upwell_engine.settings import EngineSettings


def _size(checkpoint: Path) -> int:
    if checkpoint.is_dir():
        return sum(file.stat().st_size for file in checkpoint.glob("*.safetensors"))
    parts = map(checkpoint.with_name, names.parts(checkpoint.name))
    return sum(file.stat().st_size for file in parts if file.exists())


if __name__ == "__main__":
    sizes, bases = [], dict[str, str]()
    try:
        for settings in map(EngineSettings.from_dict, json.loads(sys.argv[1])):
            sizes.append(_size(fetch_model(settings.model, settings.revision)[0]))
            if settings.draft_model:
                fetch_checkpoint(settings.draft_model)
            for name, path in (settings.lora_modules or {}).items():
                bases.setdefault(name, str(read_config(fetch_adapter(path)).get("base_model_name_or_path")))
    except EngineError as error:
        print(*str(error).splitlines())
        sys.exit(1)
    print(json.dumps([sizes, bases]))
