import json
import os
import subprocess
import sys
import time

import pytest

from trtfleet.cli.main import main
from trtfleet.records.cache_limit import lease, using_cache
from trtfleet.records.files import cached_folder, is_damaged, stamps_file

MIB = 2**20


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TRTFLEET_CACHE", str(tmp_path))
    return tmp_path


def entry(key, hours_ago=0, fill=lambda folder: (folder / "data").write_bytes(bytes(MIB))):
    folder = cached_folder("graphs", key, fill)
    if hours_ago:
        os.utime(stamps_file(folder), (time.time() - 3600 * hours_ago,) * 2)
    return folder


def test_what_lay_unused_for_longest_goes_first_and_what_is_in_use_stays(monkeypatch):
    oldest, old, recent, used_again = (entry(age, age) for age in (3, 2, 1, 4))
    monkeypatch.setenv("TRTFLEET_CACHE_GIB", str(3.5 / 1024))
    with using_cache():
        assert entry(4, fill=None) == used_again
        new = entry("new")
    assert [it.exists() for it in (oldest, old, recent, used_again)] == [False, False, True, True]
    monkeypatch.setenv("TRTFLEET_CACHE_GIB", "0")
    time.sleep(0.02)
    with using_cache():
        entry("new")
    assert list(new.parent.iterdir()) == [new] and not is_damaged(new)
    assert not is_damaged(entry(3))


def test_clear_spares_what_another_process_uses_until_that_is_killed(cache, capsys):
    unused, used = entry("unused", 1), entry("used", 1)
    statistics = cache / "statistics" / f"{'a' * 32}.npz"
    mine = [cache / "notes.txt", cache / "graphs" / "mine.onnx"]
    for file in (statistics, *mine):
        file.parent.mkdir(exist_ok=True)
        file.write_text("kept")
        os.utime(file, (0, 0))
    script = """
from trtfleet.records import cache_limit, files
with cache_limit.lease():
    print(files.cached_folder("graphs", "used", None), flush=True)
    input()
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", script], **pipes) as campaign:
        assert campaign.stdout.readline().strip() == str(used)
        assert main(["cache", "clear"]) == 0
        campaign.kill()
    assert "Running commands use the other 1.0 MiB" in capsys.readouterr().out
    assert not is_damaged(used) and statistics.exists() and not unused.exists()
    time.sleep(0.02)
    assert main(["cache", "clear"]) == 0
    assert not (used.exists() or statistics.exists()) and all(it.exists() for it in mine)


def test_clear_leaves_what_only_looks_like_ours_and_follows_no_link(cache, tmp_path_factory):
    elsewhere = tmp_path_factory.mktemp("elsewhere")
    (elsewhere / "data").touch()

    def cleared(*names):
        for name in names:
            (cache / name).mkdir(parents=True, exist_ok=True)
            os.utime(cache / name, (0, 0))
        assert main(["cache", "clear"]) == 0
        return [not (cache / name).exists() for name in names]

    unstamped, kernels = f"samples/{'a' * 32}", "kernels/T4_tensorrt-10.3_cuda-12.4"
    assert cleared(unstamped, "builds/ops_cuda-12.4") == [True, False]
    ours = entry("ours", 1, lambda folder: (folder / "link").symlink_to(elsewhere))
    assert cleared("photos", unstamped, kernels) == [False, False, True]
    assert not ours.exists() and (elsewhere / "data").exists()


def test_a_file_that_two_entries_share_counts_once(capsys, monkeypatch):
    first = entry("first", 1)
    with lease():
        cached_folder("samples", "second", lambda it: os.link(first / "data", it / "data"))
        assert main(["cache", "--format", "json"]) == 0
    kinds = {it["kind"]: it for it in json.loads(capsys.readouterr().out)}
    assert sum(it["size_mib"] for it in kinds.values()) == 1
    assert (kinds["graphs"]["in_use_mib"], kinds["samples"]["in_use_mib"]) == (0, 0.5)
    monkeypatch.setenv("TRTFLEET_CACHE_GIB", "lots")
    assert main(["cache"]) == 2 and "TRTFLEET_CACHE_GIB is 'lots'" in capsys.readouterr().err
