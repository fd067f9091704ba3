"""What a run on an accelerator does before it trusts a Pallas kernel. Here the kernels are interpreted."""

import dataclasses

import jax.numpy as jnp
import pytest

import cegrpo
from cegrpo.sampling import read_pallas
from cegrpo.stages import kernel_checks
from cegrpo.stages.setup import Setup
from flaxvlm import attention
from flaxvlm.attention import xla


def setup_with(**changes):
    config = cegrpo.load_config("smoke")
    config.update_from_flattened_dict(changes)
    return Setup.here(config)


def as_on_a_tpu():
    """`auto` has chosen the kernel."""
    return dataclasses.replace(setup_with(), sampler_kernel="pallas")


def test_a_sound_kernel_stays(caplog):
    assert as_on_a_tpu().with_checked_kernels().sampler_config.kernel == "pallas"
    assert not caplog.records


def refuse_to_compile(*_):
    raise NotImplementedError("Mosaic failed to compile TPU kernel")


def read_a_token_too_many(cache, table, live, plan=read_pallas.plan):
    return plan(cache, table._replace(trunk_filled=jnp.where(table.trunk_filled == 3, 4, table.trunk_filled)), live)


def give_nan(*arguments, read=read_pallas.read):
    softmax = read(*arguments)
    return softmax._replace(weighted=softmax.weighted.at[0, 0, 0, 0].set(jnp.nan))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "fault", "said"),
    [
        ("read", refuse_to_compile, "Mosaic failed"),
        ("plan", read_a_token_too_many, "differs"),
        ("read", give_nan, "inf"),
    ],
)
def test_under_auto_a_faulty_kernel_is_replaced_with_a_warning(monkeypatch, caplog, name, fault, said):
    monkeypatch.setattr(read_pallas, name, fault)
    assert as_on_a_tpu().with_checked_kernels().sampler_config.kernel == "xla"
    assert said in caplog.text and "sampler.kernel=xla" in caplog.text


def test_a_faulty_kernel_that_was_asked_for_by_name_stops_the_run(monkeypatch):
    monkeypatch.setattr(read_pallas, "read", refuse_to_compile)
    with pytest.raises(kernel_checks.KernelError, match=r"sampler\.kernel=pallas failed to compile"):
        setup_with(**{"sampler.kernel": "pallas"}).with_checked_kernels()


@pytest.mark.slow
def test_a_kernel_that_lets_a_branch_see_its_sibling_is_caught(monkeypatch):
    def causal(q, k, v, begin, end):
        return xla.blocked(q, k, v, end.max(-1, keepdims=True) + 0 * end, begin)

    monkeypatch.setitem(attention.FUSED, "flash", causal)
    with pytest.raises(kernel_checks.KernelError, match=r"model\.attention=flash differs"):
        setup_with(**{"model.attention": "flash"}).with_checked_kernels()
