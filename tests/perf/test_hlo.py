"""Counts in a small program, written as the TPU's compiler writes them and worked out by hand."""

from perf import hlo

TEXT = """\
%product (a: bf16[8,16], b: bf16[3,16,32], i: s32[]) -> bf16[8,32] {
  %a = bf16[8,16]{1,0} parameter(0)
  %b = bf16[3,16,32]{2,1,0} parameter(1)
  %i = s32[]{:S(2)} parameter(2)
  %layer = bf16[1,16,32]{2,1,0} dynamic-slice(%b, %i), dynamic_slice_sizes={1,16,32}
  %matrix = bf16[16,32]{1,0} bitcast(%layer)
  ROOT %out = bf16[8,32]{1,0} convolution(%a, %matrix), dim_labels=bf_io->bf
}

%body (state: (s32[])) -> bf16[8,32] {
  %x = bf16[8,16]{1,0:S(1)} parameter(0)
  %stack = bf16[3,16,32]{2,1,0} parameter(1)
  %index = s32[]{:S(2)} parameter(2)
  ROOT %fused = bf16[8,32]{1,0} fusion(%x, %stack, %index), kind=kOutput, calls=%product
}

%test (state: (s32[])) -> pred[] {
  %turn = s32[] parameter(0)
  %bound = s32[] constant(3)
  ROOT %more = pred[] compare(%turn, %bound), direction=LT
}

ENTRY %main (state: (s32[])) -> (s32[]) {
  %state = (s32[]) parameter(0)
  ROOT %loop = (s32[]) while(%state), condition=%test, body=%body
}
"""


def total(count, text=TEXT):
    return sum(times * count(x) for x, times in hlo.executed(hlo.parse(text), lambda loop: 10))


def test_a_loops_products_count_on_each_trip():
    assert total(hlo.matmul_flops) == 3 * 2 * 8 * 16 * 32


def test_a_loop_with_no_fixed_bound_takes_the_callers():
    assert total(hlo.matmul_flops, TEXT.replace("constant(3)", "parameter(1)")) == 10 * 2 * 8 * 16 * 32


def test_a_slice_reads_only_its_part_and_fast_memory_is_free():
    assert total(hlo.hbm_bytes) == 3 * 2 * (16 * 32 + 8 * 32)
