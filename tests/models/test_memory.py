import psutil
import pytest
import torch

from circuits.models import memory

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
