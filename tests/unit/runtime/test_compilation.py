"""The compilation cache, array partitioning and compiler options."""

import dataclasses
import weakref

import jax
import numpy as np
import pytest
from jax.tree_util import Partial

from jaxrobust.runtime import compilation, sharding
from jaxrobust.runtime.backend import PROFILES, use_profile
from jaxrobust.runtime.compilation import combine_identities, compile_cached, partition_arrays


class MockProgram:
    def __init__(self, *arguments):
        self.arguments = arguments


class OtherMockProgram(MockProgram):
    pass


def test_compile_cached_reuses_program_for_equal_call():
    program = compile_cached(MockProgram, 1, identity="a")
    assert program.arguments == (1,)
    assert compile_cached(MockProgram, 1, identity="a") is program


@pytest.mark.parametrize(
    ("build", "argument", "identity"),
    [(OtherMockProgram, 1, "a"), (MockProgram, 2, "a"), (MockProgram, 1, "b")],
    ids=["builder", "argument", "identity"],
)
def test_compile_cached_builds_again_for_different_call(build, argument, identity):
    program = compile_cached(MockProgram, 1, identity="a")
    assert compile_cached(build, argument, identity=identity) is not program


def test_compile_cached_separates_profiles():
    programs = []
    for name in ("cpu", "gpu", "cpu"):
        with use_profile(name):
            programs.append(compile_cached(MockProgram, identity=()))
    assert programs[0] is programs[2] is not programs[1]


def test_compile_cached_stores_nothing_for_unknown_identity():
    reference = weakref.ref(compile_cached(MockProgram, identity=None))
    assert reference() is None


def test_compile_cached_evicts_only_programs_of_same_builder():
    other = compile_cached(OtherMockProgram, identity=())
    reference = weakref.ref(compile_cached(MockProgram, identity="evicted"))
    for identity in range(compilation._MAX_CACHED_PROGRAMS):
        compile_cached(MockProgram, identity=("new", identity))
    assert reference() is None
    assert compile_cached(OtherMockProgram, identity=()) is other


def test_combine_identities_returns_none_if_any_is_unknown():
    assert combine_identities("a", None) is None
    assert combine_identities((), 0) == ((), 0)


def test_partition_arrays_round_trips_tree():
    weights = np.ones(2)
    arrays, combine = partition_arrays({"function": abs, "scale": 2, "weights": weights})
    assert arrays == [None, None, weights]
    assert combine(arrays) == {"function": abs, "scale": 2, "weights": weights}


def test_combiners_are_equal_only_for_same_static_leaves():
    def get_combiner(*arguments):
        return partition_arrays(Partial(max, *arguments))[1]

    assert get_combiner(np.ones(2), abs) == get_combiner(np.zeros(2), abs)
    assert get_combiner(np.ones(2), abs) != get_combiner(np.ones(2), round)


def get_compiler_options(monkeypatch):
    mesh = sharding.make_local_mesh()
    compilation.jit_program(abs, mesh)  # Caches which options XLA supports.
    with monkeypatch.context() as patch:
        patch.setattr(jax, "jit", lambda _, compiler_options: compiler_options)
        return compilation.jit_program(abs, mesh)


@pytest.mark.parametrize("name", PROFILES)
def test_jit_program_applies_options_only_on_platform_of_profile(name, monkeypatch):
    options = (("xla_embed_ir_in_executable", False),)
    expected = dict(options) if name == jax.default_backend() else {}
    with use_profile(dataclasses.replace(PROFILES[name], compiler_options=options)):
        assert get_compiler_options(monkeypatch) == expected


def test_jit_program_skips_options_that_xla_rejects(monkeypatch):
    monkeypatch.setattr(compilation, "_YNNPACK_OPTION", "xla_cpu_no_such_option")
    options = (("xla_no_such_option", 1),)
    profile = dataclasses.replace(PROFILES[jax.default_backend()], compiler_options=options)
    with use_profile(profile), pytest.warns(UserWarning, match="xla_no_such_option"):
        assert compilation.jit_program(abs, sharding.make_local_mesh(), ynnpack_fusions="")(-3) == 3
