import pytest
import torch
import torch._inductor.config

INDUCTOR = {
    "fx_graph_cache": False,  # it misses changes to an operator
    "compile_threads": 1,
    "cpp.vec_isa_ok": False,  # probing for vector instructions, and their headers, take most of a C++ build
    "cpp_cache_precompile_headers": False,
}


@pytest.fixture(autouse=True)
def fresh_compiler():
    """A third compilation of one function raises."""
    torch.compiler.reset()
    with (
        torch._dynamo.config.patch(recompile_limit=2, fail_on_recompile_limit_hit=True),
        torch._inductor.config.patch(INDUCTOR),
    ):
        yield
