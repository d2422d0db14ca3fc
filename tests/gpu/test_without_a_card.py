"""Evidence for the GPU's code that needs no GPU. None of it is a run on one. It needs g++ and the `triton` extra."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from covey.kernels.interface import Scoring

HERE = Path(__file__).parent
SHARED_MEMORY_KIB = {75: 64, 80: 163, 89: 99, 90: 227, 120: 99}
pytestmark = [pytest.mark.slow, pytest.mark.skipif(torch.cuda.is_available(), reason="the real kernels are tested")]


def python(*arguments, **variables):
    paths = os.pathsep.join(filter(None, [str(HERE.parent), os.environ.get("PYTHONPATH")]))
    ran = subprocess.run(
        [sys.executable, *arguments], env=os.environ | variables | {"PYTHONPATH": paths}, capture_output=True, text=True
    )
    assert ran.returncode == 0, ran.stdout[-6000:] + ran.stderr[-6000:]
    return ran.stdout


@pytest.mark.skipif(torch.backends.cuda.is_built(), reason="the shim is for a CPU build of torch")
def test_a_step_on_fake_cuda_tensors_waits_for_the_device_once_per_burst(tmp_path):
    root, shim = Path(torch.__file__).parent, tmp_path / "fake_cuda.so"
    libraries = [f"-L{root}/lib", f"-Wl,-rpath,{root}/lib", "-lc10", "-ltorch_cpu"]
    build = ["g++", "-std=c++20", "-shared", "-fPIC", f"-I{root}/include", HERE / "fake_cuda.cpp", *libraries]
    subprocess.run([*build, "-o", shim], check=True)
    cases = json.loads(python(HERE / "fake_cuda.py", shim))
    assert len(cases) >= 3
    for first, second in cases.values():
        # The 49 tokens take a prefill, which also reads its lengths, and bursts of 4, 5, 10, 16 and 13.
        assert second["sampling"]["read"] == 2 + 5
        assert second["sampling"]["sent"] <= 10 + 2 * 5
        assert first["sampling"]["graphs"] == 1 and "graphs" not in second["sampling"]
        assert second["learning"]["read"] == 0


def test_tritons_kernels_in_its_interpreter():
    pytest.importorskip("triton")
    said = python("-m", "pytest", "-q", HERE / "test_gpu_kernels.py", "-k", "triton", TRITON_INTERPRET="1")
    assert "passed" in said and "skipped" not in said


def compile_for(capability, kernel, arguments, constants):
    """Compile a kernel as a launch with these arguments would, and return its shared memory in bytes."""
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.runtime.jit import mangle_type

    options = {name: constants.pop(name) for name in ("num_stages", "num_warps") if name in constants}
    values = dict(zip(kernel.arg_names, arguments, strict=False))
    constants |= {name: None for name, value in values.items() if value is None}
    signature = {name: "constexpr" if name in constants else mangle_type(values[name]) for name in kernel.arg_names}
    # Without the promise of alignment the compiler stages less, and the figure would be too low.
    aligned = {
        (index,): [["tt.divisibility", 16]]
        for index, value in enumerate(arguments)
        if isinstance(value, torch.Tensor) or (isinstance(value, int) and value % 16 == 0)
    }
    source = triton.compiler.ASTSource(kernel, signature, constants, aligned)
    return triton.compile(source, target=GPUTarget("cuda", capability, 32), options=options).metadata.shared


@pytest.mark.parametrize("capability", SHARED_MEMORY_KIB)
def test_tritons_kernels_compile_and_fit_in_shared_memory(capability, monkeypatch):
    pytest.importorskip("triton")
    from covey.kernels.gpu import fused

    used, half = [], torch.bfloat16 if capability >= 80 else torch.float16
    monkeypatch.setattr(
        fused, "launch", lambda kernel, _, *args, **named: used.append(compile_for(capability, kernel, args, named))
    )
    table = torch.zeros(64, 16, dtype=torch.long)
    capped = Scoring(scale=0.1, softcap=50.0, window=4096, sinks=torch.zeros(12))
    for dtype, size, scoring in [(half, 128, Scoring(scale=0.1)), (half, 256, capped), (torch.float32, 256, capped)]:
        query, pages = torch.zeros(64, 12, size, dtype=dtype), torch.zeros(1, 64, 2, 2, size, dtype=dtype)
        fused.decode_attention(table, table[:, 0], query, pages, scoring)
    x = torch.zeros(2, 14, 128, dtype=half)
    fused.rms_norm(x, torch.zeros(128), 1e-6)
    fused.rotary(x, x[:, :1], x[:, :1])
    fused.gate(x.flatten(1))
    fused.sample(torch.zeros(2, 151_936), torch.zeros(2, 1), 1.0)
    print(f"sm_{capability}, KiB:", [round(size / 1024, 1) for size in used])
    assert len(used) == 11 and 0 < max(used) <= 1024 * SHARED_MEMORY_KIB[capability]


def test_flex_attention_fits_in_shared_memory():
    pytest.importorskip("triton")
    heads = [(capability, "bfloat16", 256) for capability in (120, 80, 90, 89)]
    heads += [(75, "float32", 128), (75, "float16", 128), (89, "bfloat16", 128)]
    cases = [(capability, SHARED_MEMORY_KIB[capability], *head) for capability, *head in heads]
    for case, line in zip(cases, python(HERE / "flex_for_a_card.py", json.dumps(cases)).splitlines(), strict=True):
        forward, backward = json.loads(line)
        assert 0 < forward <= 1024 * case[1] and 0 < backward <= 1024 * case[1], case
