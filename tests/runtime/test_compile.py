"""NVRTC and the caches."""

import os
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from fusionfe.executor.runtime import (
    CompileError,
    Kernel,
    compile_cubin,
    disk_cache,
    module_cache,
    nvrtc,
    progress,
    target_named,
)
from fusionfe.executor.runtime.disk_cache import cached
from fusionfe.executor.runtime.module_cache import ModuleCache
from fusionfe.executor.runtime.sources import headers_of
from fusionfe.executor.runtime.stats import stats


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FUSIONFE_CACHE_DIR", str(tmp_path))
    return tmp_path


def entries(cache):
    return [path for path in cache.rglob("*") if path.is_file()]


@pytest.mark.parametrize("arch", [75, 80, 89, 90])
def test_packs_stay_in_registers(kernel, arch):
    preamble = """template <class T> DEV void scale(T* x) {
          const auto p = load_unaligned<8>(x + 3 * threadIdx.x);
          Wide<T> v[8];
          UNROLL for (int j = 0; j < 8; j++) v[j] = p[j] * 3;
          store_vector<LAST_USE>(x, pack<T>(v));
        }"""
    types = ["half", "bf16", "fp8_e4m3", "fp8_e5m2", "fp8_e8m0", "i8", "float", "double"]
    body = "".join(f"scale(({name}*)x);" for name in types)
    cubin = compile_cubin(kernel("char* x", body, preamble=preamble).source, arch)
    assert cubin.image.startswith(b"\x7fELF")
    assert 8 < cubin.registers <= 255
    assert cubin.spilled_bytes == 0


def test_local_memory_is_reported(kernel):
    body = "int v[100]; for (int j = 0; j < 100; j++) v[x[j]] = j; x[t] = v[t];"
    assert compile_cubin(kernel("int* x", body).source, 80).spilled_bytes >= 400


def test_errors_name_their_cause(kernel):
    with pytest.raises(CompileError, match=r"(?s)bug in fusionfe.*no_such_name"):
        compile_cubin(kernel("int unused", "no_such_name();").source, 80)
    with pytest.raises(RuntimeError, match="cannot compile for sm_11"):
        compile_cubin("", 11)
    with pytest.raises(ValueError, match=r"unknown target 'h10'.*'h100'"):
        target_named("h10")


@pytest.mark.parametrize(("card", "compiled_for"), [(103, 100), (121, 120), (88, 86), (90, 90)])
def test_an_unknown_card_gets_the_code_of_its_family(kernel, monkeypatch, card, compiled_for):
    monkeypatch.setattr(nvrtc, "_known_archs", lambda: (75, 80, 86, 87, 89, 90, 100, 101, 120))
    assert f".target sm_{compiled_for}\n" in nvrtc.compile_ptx(kernel("int* x", "x[t] = 1;").source, card)
    for other, cause in [(70, "too old"), (130, "too new")]:
        with pytest.raises(RuntimeError, match=cause):
            compile_cubin("", other)


def test_a_source_is_compiled_once_for_each_architecture(cache, kernel):
    source, before = kernel("int* x", "x[t] = 1;").source, stats()
    assert compile_cubin(source, 80) == compile_cubin(source, 80) != compile_cubin(source, 90)
    assert stats().compilations == before.compilations + 2
    assert stats().disk_cache_hits == before.disk_cache_hits + 1
    assert set(headers_of(source)) == {"vector.cuh", "primitives.cuh", "types.cuh"}


@pytest.mark.parametrize("damage", [lambda entry: b"", lambda entry: entry[:-1], lambda entry: entry + b"!"])
def test_a_damaged_entry_is_rebuilt(cache, damage):
    cached("key", lambda: b"first")
    [path] = entries(cache)
    path.write_bytes(damage(path.read_bytes()))
    assert cached("key", lambda: b"second") == b"second"
    assert cached("key", lambda: b"third") == b"second"


def test_the_disk_cache_keeps_its_size_and_what_is_used(cache, monkeypatch):
    monkeypatch.setattr(disk_cache, "MAX_BYTES", 16 * 5000)
    cached("favourite", lambda: b"kept")
    for n in range(200):
        for path in entries(cache):  # The file system's clock may be coarser than this loop.
            os.utime(path, (0, path.stat().st_mtime - 1))
        assert cached("favourite", lambda: b"lost") == b"kept"
        cached(n, lambda: bytes(1000))
    assert 16 * 3000 < sum(path.stat().st_size for path in entries(cache)) <= 16 * 5000


def test_writers_and_evictions_may_race(cache, monkeypatch):
    monkeypatch.setattr(disk_cache, "MAX_BYTES", 16 * 9000)
    payloads = [bytes([n % 50]) * 1000 for n in range(500)]
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(lambda p: cached(p, lambda: p), payloads)) == payloads


def test_a_folder_that_others_can_write_is_not_used(cache):
    cached("key", lambda: b"first")
    [folder] = cache.iterdir()
    assert all(path.stat().st_mode & 0o077 == 0 for path in cache.rglob("*"))
    folder.chmod(0o777)
    with pytest.warns(RuntimeWarning, match="other users"):
        assert cached("key", lambda: b"second") == b"second"


def test_an_unwritable_folder_warns_once(cache, monkeypatch, recwarn):
    (cache / "file").touch()
    monkeypatch.setenv("FUSIONFE_CACHE_DIR", str(cache / "file" / "below"))
    assert [cached("key", lambda: b"built") for _ in range(2)] == [b"built"] * 2
    assert ["FUSIONFE_CACHE_DIR" in str(warning.message) for warning in recwarn] == [True]


def named(sources):
    return [Kernel("example", source, "", 32) for source in sources]


def test_the_least_recently_used_module_is_evicted(monkeypatch):
    monkeypatch.setattr(module_cache, "MAX_MODULES", 2)
    built = []
    modules = ModuleCache(lambda k: built.append(k.source), lambda k, _: k.source.upper())
    for sources in ("aba", "a", "c", "ab"):
        assert modules.get(named(sources)) == list(zip(named(sources), sources.upper()))
    assert sorted(built) == list("abbc")


def test_compiling_starts_before_the_last_kernel_is_made():
    began = threading.Event()

    def kernels():
        yield from named("ab")
        assert began.wait(30)
        yield from named("c")

    assert len(ModuleCache(lambda k: began.set(), lambda k, _: k).get(kernels())) == 3


@pytest.mark.parametrize("terminal", [True, False])
def test_slow_compilation_shows_progress_at_a_terminal(monkeypatch, capsys, terminal):
    monkeypatch.setattr(progress, "AFTER_SECONDS", 0)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: terminal)
    monkeypatch.delitem(sys.modules, "ipykernel", raising=False)
    ModuleCache(lambda k: time.sleep(float(k.source)), lambda k, _: k).get(named(["0", "0.5"]))
    assert ("1/2" in capsys.readouterr().err) == terminal
