"""Installs the peers and finds their best settings. Everything is made on first use, and kept in one folder."""

import json
import subprocess
import sys
import tarfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from turn_taking import Arm, run_alone

sys.path.append(str(Path(__file__).resolve().parents[1]))
from trl_env import ROOT, trl_python

# Unsloth's own list of requirements has xformers, Triton and torchvision, which its CPU back end does not use.
UNSLOTH = ["unsloth==2026.10.9", "unsloth_zoo==2026.12.13"]
UNSLOTH_NEEDS = [
    *("trl==1.15.0", "transformers==5.17.0", "datasets<5", "peft", "accelerate", "psutil", "sentencepiece", "protobuf"),
    *("pillow", "msgspec", "einops", "tyro", "pydantic", "nest-asyncio", "structlog", "wheel", "requests"),
]
LLAMA_CPP_PYTHON = "0.3.38"
GGUF_TYPES = {"float32": "f32", "bfloat16": "bf16"}


def run(*command: object, **options) -> None:
    subprocess.run([str(part) for part in command], check=True, stdout=sys.stderr, **options)


def pip(python: Path | str, action: str, *arguments: object) -> None:
    run(python, "-m", "pip", action, "--quiet", "--no-deps", *arguments)


@dataclass(frozen=True)
class Peers:
    folder: Path
    """It belongs to one machine, as llama.cpp is built for its processor and the probes are timed on it."""

    def earlier_covey(self, revision: str) -> dict[str, str]:
        """Return the environment variables under which this Python imports Covey as of a git revision."""
        resolve = ["git", "-C", ROOT, "rev-parse", "--verify", f"{revision}^{{commit}}"]
        commit = subprocess.run(resolve, stdout=subprocess.PIPE, text=True, check=False).stdout.strip()
        if not commit:
            sys.exit(f"--earlier: {revision} is not a revision of this repository.")
        target = self.folder / f"covey-{commit[:12]}"
        self._once(target.name, lambda: pip(sys.executable, "install", "-t", target, f"git+{ROOT.as_uri()}@{commit}"))
        return {"PYTHONPATH": str(target)}

    def lab(self, task: str, revision: str) -> Path:
        """Return a lab model's run.toml. The earlier revision builds it, so that both revisions can read it."""
        out, [source] = self.folder / f"lab-{task}", self.earlier_covey(revision).values()
        command = ["env", f"PYTHONPATH={source}", sys.executable, "-m", "covey", "lab", task, "--out", out]
        self._once(out.name, lambda: run(*command))
        return out / "run.toml"

    def trainer(self, name: str, job: dict, precisions: list[str], case: str) -> Arm:
        """Return the arm of `trl` or `unsloth`, at the precision and micro-batch at which it learns fastest."""
        python = trl_python(self.folder / name) if name == "trl" else self._unsloth()
        # Unsloth writes generated code, by default into the working directory.
        arm = Arm(f"run_{name}.py", job, python, {"UNSLOTH_COMPILE_LOCATION": str(self.folder / "unsloth-cache")})
        tried = []
        for precision in precisions:
            if job["micro_batch"]:
                tried = [(0.0, precision, job["micro_batch"])]
                continue
            probe = replace(arm, job=job | {"precision": precision, "micro_batch": job["group_size"], "probe": True})
            found = self._probe(f"{name} {precision} {case}", probe)
            tried += [(seconds, precision, int(rows)) for rows, seconds in found["seconds"].items()]
        _, precision, micro_batch = min(tried)
        return replace(arm, job=job | {"precision": precision, "micro_batch": micro_batch})

    def llama_cpp(self, job: dict, case: str) -> Arm:
        """Return llama.cpp's arm, with its fastest settings for each number of rows."""
        source = self.folder / f"llama_cpp_python-{LLAMA_CPP_PYTHON}"
        self._once(source.name, lambda: self._build_llama_cpp(source))
        gguf = self.folder / f"{Path(job['model']).name}-{job['precision']}.gguf"
        self._once(gguf.name, lambda: _convert(source, job["model"], job["precision"], gguf))
        environment = {"PYTHONPATH": f"{source}:{source / 'needs'}", "LLAMA_CPP_LIB_PATH": str(source / "build/bin")}
        arm = Arm("sample_llama.py", job | {"gguf": str(gguf)}, environment=environment)
        found = self._probe(f"llama.cpp {job['precision']} {case}", replace(arm, job=arm.job | {"probe": True}))
        best = {rows: ranked[0]["settings"] for rows, ranked in found["ranked"].items()}
        return replace(arm, job=arm.job | {"settings": best})

    def _unsloth(self) -> Path:
        python = self.folder / "unsloth/bin/python"

        def install() -> None:
            run(ROOT / "scripts/make-env", python.parents[1], *UNSLOTH_NEEDS)
            pip(python, "install", *UNSLOTH)

        self._once("-".join(UNSLOTH), install)
        return python

    def _build_llama_cpp(self, source: Path) -> None:
        """Build the library for this processor. llama-cpp-python's source package holds it and its bindings."""
        if not source.exists():
            package = f"llama-cpp-python=={LLAMA_CPP_PYTHON}"
            pip(sys.executable, "download", "--no-binary", "llama-cpp-python", "--dest", self.folder, package)
            with tarfile.open(f"{source}.tar.gz") as archive:
                archive.extractall(self.folder, filter="data")
        pip(sys.executable, "install", "--upgrade", "--target", source / "needs", "diskcache", "sentencepiece")
        if not (source / "build/CMakeCache.txt").exists():
            options = ["-DCMAKE_BUILD_TYPE=Release", "-DGGML_NATIVE=ON", "-DBUILD_SHARED_LIBS=ON"]
            options += [f"-DLLAMA_BUILD_{x}=OFF" for x in ("COMMON", "TESTS", "TOOLS", "EXAMPLES", "SERVER", "APP")]
            options += [f"-DCMAKE_PROJECT_llama.cpp_INCLUDE={Path(__file__).resolve().with_name('llama.cmake')}"]
            run("cmake", "-S", source / "vendor/llama.cpp", "-B", source / "build", *options)
        run("cmake", "--build", source / "build", "--target", "llama")

    def _once(self, name: str, make: Callable[[], object]) -> None:
        """Call `make` unless it has succeeded before under this name."""
        mark = self.folder / "made" / name
        if not mark.exists():
            print(f"Making {name} in {self.folder} ...", file=sys.stderr)
            mark.parent.mkdir(parents=True, exist_ok=True)
            make()
            mark.touch()

    def _probe(self, name: str, arm: Arm) -> dict:
        file = self.folder / "probes" / f"{name.replace('/', '-')}.json"
        if not file.exists():
            print(f"Probing {name} ...", file=sys.stderr)
            [found] = run_alone(arm, 1)["steps"]
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(json.dumps(found))
        return json.loads(file.read_text())


def _convert(source: Path, model: str, precision: str, gguf: Path) -> None:
    from huggingface_hub import snapshot_download

    wanted = ["*.json", "*.txt", "*.safetensors"]
    folder = model if Path(model).is_dir() else snapshot_download(model, allow_patterns=wanted)
    converter = [
        "env",
        f"PYTHONPATH={source / 'needs'}",
        sys.executable,
        source / "vendor/llama.cpp/convert_hf_to_gguf.py",
    ]
    run(*converter, folder, "--outtype", GGUF_TYPES[precision], "--outfile", gguf)
