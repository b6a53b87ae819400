import json
import re
import subprocess
import sys

import psutil
import pytest
import torch
from safetensors.torch import save_file

import circuits
from circuits.cli import main
from circuits.engine.loop import Pass
from circuits.models import memory
from circuits.models.twin import certify_config
from tests.support.small_models import save_small_model, small_model

CPU = torch.device("cpu")


@pytest.fixture
def groups(tmp_path, monkeypatch):
    """Lays out control groups' files, and gives the memory that is then free."""
    monkeypatch.setattr(memory, "_OWN_GROUPS", tmp_path / "own")
    monkeypatch.setattr(memory, "_GROUPS", tmp_path)

    def free(files):
        for name, content in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{content}\n")
        return memory.free_memory(CPU)

    return free


def test_the_tightest_group_above_a_job_counts_and_cached_files_are_free(groups):
    files = {"own": "0::/job/step", "job/step/memory.max": "max", "job/step/memory.current": 10}
    files |= {"job/memory.max": 1000, "job/memory.current": 900, "memory.max": 5000}
    files |= {
        "job/memory.stat": "anon 600\ninactive_file 200\nactive_file 100",
        "memory.current": 0,
    }
    assert groups(files) == 400


def test_a_container_of_version_1_that_hides_its_own_path(groups):
    files = {"own": "3:cpu,cpuacct:/docker/a\n2:memory:/docker/a"}
    files |= {"memory/memory.limit_in_bytes": 1000, "memory/memory.usage_in_bytes": 700}
    assert groups(files | {"memory/memory.stat": "inactive_file 1\ntotal_inactive_file 50"}) == 350


def test_a_slurm_jobs_request_counts_less_what_is_in_use(groups, monkeypatch):
    assert groups({}) > 2**29  # with no control groups, as on Windows and macOS
    used = psutil.Process().memory_info().rss // 2**20
    monkeypatch.setenv("SLURM_MEM_PER_CPU", str(used // 2 + 100))
    monkeypatch.setenv("SLURM_CPUS_ON_NODE", "2")
    assert groups({}) / 2**20 == pytest.approx(200, abs=20)
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "1")
    assert groups({}) == 0


def test_a_limit_on_the_address_space_counts(groups, monkeypatch):
    limit = psutil.Process().memory_info().vms + 200 * 2**20
    monkeypatch.setattr(psutil.Process, "rlimit", lambda *_: (limit, limit))
    assert groups({}) / 2**20 == pytest.approx(200, abs=80)


@pytest.fixture(scope="module")
def long_prompts(tmp_path_factory):
    """A model of a long context, and a file of three pairs that fill it."""
    folder = save_small_model(
        tmp_path_factory.mktemp("long"), "llama", max_position_embeddings=8192
    )
    pairs = torch.randint(3, 200, (3, 2, 8192), generator=torch.Generator().manual_seed(0)).tolist()
    lines = (json.dumps({"clean": clean, "corrupt": corrupt}) for clean, corrupt in pairs)
    (folder / "task.jsonl").write_text("\n".join(lines))
    return folder, folder / "task.jsonl"


@pytest.mark.parametrize("command", ["verify --edge L0H0:L1H1:K", "sweep", "decompose --head L1H1"])
def test_a_job_past_the_setting_is_refused_with_the_flag_that_helps(command, long_prompts, capsys):
    (verb, *flags), (model, task) = command.split(), map(str, long_prompts)
    assert main([verb, model, *flags, "--task", task, "--memory", "1"]) == 2
    assert re.search(r"will not fit.*setting is 1 GB.*--memory \d", capsys.readouterr().err)


@pytest.mark.parametrize("verb", [circuits.discover, circuits.report])
def test_a_search_is_refused_before_any_run(verb, long_prompts, monkeypatch):
    model = circuits.load(long_prompts[0])
    monkeypatch.setenv("CIRCUITS_MEMORY_GB", "1")
    monkeypatch.setattr(Pass, "advance", None)
    with pytest.raises(circuits.InputError, match="will not fit.*--memory"):
        verb(model, long_prompts[1])


def test_the_scores_of_16384_heads_are_refused_under_the_default_setting(tmp_path):
    sizes = {"num_hidden_layers": 64, "num_attention_heads": 256, "num_key_value_heads": 1}
    with pytest.raises(circuits.InputError, match="16,384 heads will not fit"):
        circuits.score(save_small_model(tmp_path, "llama", head_dim=2, hidden_size=256, **sizes))


CAPPED = """
import json, resource, sys
import psutil
import circuits

folder, room = sys.argv[1], int(sys.argv[2])
task = [{"clean": [1, 2, 3, 4], "corrupt": [1, 5, 3, 4]}]


def results(folder, **options):
    effect = circuits.verify(circuits.load(folder, **options), "L0H0:L1H1:K", task).effect
    return [float(circuits.score(folder, cache=False).frame()["score"].sum()), effect]


results(sys.argv[3])  # everything is imported before the cap is set
limit = psutil.Process().memory_info().vms + room
resource.setrlimit(resource.RLIMIT_AS, (limit, resource.RLIM_INFINITY))
capped, streamed = results(folder), circuits.load(folder).placement.stream
resource.setrlimit(resource.RLIMIT_AS, (resource.RLIM_INFINITY,) * 2)
print(json.dumps([streamed, capped, results(folder, stream=False)]))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs a cap on the address space")
def test_one_file_larger_than_the_memory_cap_is_scored_and_streamed(small_folder, tmp_path):
    module = small_model("llama", num_hidden_layers=16, intermediate_size=1)
    module.config.intermediate_size = width = 20_000
    module.config.save_pretrained(tmp_path)
    wide = torch.randn(width, 32, generator=torch.Generator().manual_seed(0)) / 100
    weights = {
        key: (wide.T.contiguous() if "down" in key else wide.clone()) if "mlp" in key else value
        for key, value in module.state_dict().items()
    }
    save_file(weights, file := tmp_path / "model.safetensors")
    certify_config("large", json.loads((tmp_path / "config.json").read_text()))  # and cached
    room = file.stat().st_size * 3 // 4
    command = [sys.executable, "-c", CAPPED, tmp_path, str(room), small_folder("llama")]

    done = subprocess.run(command, capture_output=True, text=True)

    assert done.returncode == 0, done.stderr
    streamed, capped, free = json.loads(done.stdout)
    assert streamed and capped == pytest.approx(free, rel=1e-5)


@pytest.mark.parametrize(
    "words",
    [
        "[enforce fail at alloc_cpu.cpp:127] DefaultCPUAllocator: can't allocate memory: you tried",
        "[enforce fail at alloc_cpu.cpp:116] DefaultCPUAllocator: not enough memory: you tried",
        "The paging file is too small for this operation to complete. (os error 1455)",
    ],
)
def test_each_systems_words_for_running_out_get_the_usual_message(tmp_path, monkeypatch, words):
    def run_out(*_, **__):
        raise RuntimeError(words)

    (module := small_model("llama")).config.save_pretrained(tmp_path)
    torch.save(module.state_dict(), tmp_path / "pytorch_model.bin")
    monkeypatch.setattr("transformers.AutoModelForCausalLM.from_pretrained", run_out)
    with pytest.raises(circuits.InputError, match="ran out of memory"):
        circuits.load(tmp_path)
