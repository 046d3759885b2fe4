import os
import shutil

from upwell_engine import LLM


def revision(folder, **settings):
    return LLM(folder, **settings)._engine.info.revision


def test_the_revision_follows_the_bytes_and_the_flags_alone(tiny_llama, tmp_path):
    original = revision(tiny_llama)
    copy = shutil.copytree(tiny_llama, tmp_path / "copy", copy_function=shutil.copyfile)
    assert revision(copy) == original
    assert revision(copy, quantization="int8") != original

    weights = copy / "model.safetensors"
    before, content = weights.stat(), bytearray(weights.read_bytes())
    content[-4] ^= 1
    weights.write_bytes(content)
    os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert revision(copy) != original
