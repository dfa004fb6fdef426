// Problems that between them reach every kernel of an operator.
#pragma once

#include <array>
#include <vector>

#include "ops/pack/move.h"

namespace chanwise::testing {

inline constexpr std::array sample_problems{
    "depthwise input=16x32x28x28 filter=13x13 padding=6 bias=yes dtype=float16",
    "depthwise input=64x128x32x32 filter=13x13 padding=6 bias=yes residual=yes dtype=float16",
    "depthwise input=2x128x256x256 filter=31x31 padding=15 bias=yes dtype=float16",
    "depthwise input=64x512x14x14 filter=27x27 padding=13 bias=yes dtype=float16 layout=last",
    "depthwise input=16x32x28x28 filter=7x7 stride=2 padding=3 dtype=bfloat16 layout=last pass=grad_input",
    "depthwise input=64x8x56x56 filter=5x5 padding=2 bias=yes dtype=bfloat16 pass=grad_weight",
    "depthwise input=32x256x14x14 filter=27x27 padding=13 dtype=float16 pass=grad_weight",
    "depthwise input=64x256x28x28 filter=13x13 stride=2 padding=6 dtype=float16 pass=grad_weight",
    "depthwise input=64x256x24x24 filter=21x21 padding=10 dtype=float16 pass=grad_weight",
    "depthwise input=8x32x28x28 filter=5x5 padding=2 bias=yes dtype=bfloat16 layout=last pass=grad_weight",
    "depthwise input=8x32x28x28 filter=5x5 padding=2 bias=yes dtype=float16 layout=last",
    "depthwise input=8x32x28x28 filter=5x5 padding=2 dtype=bfloat16 layout=last pass=backward",
    "depthwise input=8x32x28x28 filter=11x11 padding=5 dtype=bfloat16 layout=last",
    "depthwise input=2x3x9 filter=3 padding=1 padding_mode=reflect bias=full residual=yes activation=hswish",
    "depthwise input=8x32x28x28 filter=3x3 padding=1 residual=yes activation=relu dtype=float16 layout=last",
    "depthwise input=8x32x28x28 filter=21x21 padding=10 padding_mode=reflect",
    "depthwise input=64x32x56x56 filter=7x7 padding=3 layout=last",
    "depthwise input=1x32x28x28 filter=3x3 padding=1 bias=yes dtype=float16 layout=last pass=grad_weight",
    "depthwise input=8x32x9x28x28 filter=3x3x3 padding=1 bias=yes pass=grad_weight",
    "depthwise input=8x32x28x28 filter=3x3 padding=1 bias=yes dtype=float16 layout=last pass=backward",
    "depthwise input=8x32x28x28 filter=7x7 padding=3 bias=yes residual=yes activation=hswish dtype=int8",
    "depthwise_block input=8x32x28x28 filter=3x3 padding=1 before=relu6 after=silu dtype=bfloat16 layout=last",
    "depthwise_block input=8x32x28x28 filter=3x3 padding=1 before=relu6 after=silu mean=yes pass=backward",
    "depthwise_block input=8x64x56x56 filter=3x3 padding=1 bias=yes gate=gelu dtype=float16 pass=backward",
    "depthwise_block input=8x64x500 filter=15 padding=7 gate_before=sigmoid after=silu dtype=float16",
    "depthwise_block input=8x64x500 filter=15 padding=7 gate_before=sigmoid after=silu pass=backward",
    "causal input=2x64x999 filter=4 bias=yes activation=silu seq_idx=yes dtype=bfloat16",
    "causal input=2x64x999 filter=4 initial_states=yes dtype=bfloat16 weight.dtype=float32 pass=backward",
    "causal input=2x64x999 filter=4 final_states=yes layout=last",
    "causal input=1x64x999 filter=4 activation=silu sequences=3 dtype=float16 layout=last pass=backward",
    "causal input=2x64x999 filter=3 dilation=16 input_gate=yes output_gate=yes adds_input=yes pass=backward",
    "causal input=2x64x999 filter=3 dilation=2 input_gate=yes output_gate=yes residual=yes layout=last",
    "causal input=2x64x999 filter=20 bias=yes activation=silu seq_idx=yes initial_states=yes dtype=bfloat16",
    "causal input=2x64x999 filter=20 activation=silu final_states=yes dtype=float16 layout=last pass=backward",
    "causal_update input=8x64x1 filter=4 slots=4 cache_seqlens=yes rows=16 dtype=bfloat16",
    "depthwise input=8x32x28x28 filter=5x5 padding=2 labels=uint8",
    "correlation input=4x64x48x64 patch=21 patch_dilation=2 dtype=float16",
    "correlation input=4x60x48x64 patch=5 window=3 dtype=bfloat16 layout=last pass=backward",
    "sliding_window input=8x32x28x28 window=3 dtype=float16",
    "pad input=8x32x28x28 padding=0x0x1x1 mode=reflect pass=backward",
    "local_share input=8x64x12x12 outputs=64 filter=3 tiles=3 stride=2 padding=1 layout=last pass=grad_input",
    "local_share input=8x64x12x12 outputs=64 filter=3 tiles=3 padding=1 dtype=float16",
    "local_share input=8x32x12x12 outputs=32 filter=1 tiles=3 groups=4 dtype=float16 layout=last pass=grad_weight",
    "local_share input=8x4x12x12 outputs=8 filter=3 tiles=3 padding=1",
    "correlation input=4x60x48x64 patch=5 dtype=float16 pass=backward",
    "fused_wgrad input=8x64x28x28 outputs=64 filter=1 layout=last",
    "norm input=8x24x14x14 activation=silu weight=yes running_mean=yes mean=yes dtype=bfloat16 layout=last",
    "norm pass=apply input=8x24x4x4 dtype=float16 output.strides=384,1,96,24",
    "norm pass=backward input=8x24x7x7 activation=relu grad_bias=yes residual=yes grad_residual=yes branch=yes",
    "correlation input=2x320x64x128 groups=40 patch=1x48 one_sided=yes mean=yes dtype=float16",
    "correlation input=2x96x64x128 groups=8 patch=1x46 one_sided=yes pass=backward",
    "correlation input=2x8x12x16 patch=3 dtype=float64 pass=backward",
    "fused_wgrad input=8x64x28x28 outputs=64 filter=3 padding=1 beta=1 dtype=float16 layout=last",
    "layer_norm input=8x96x28x28 weight=yes bias=yes dtype=bfloat16 layout=last weight.dtype=float32",
    "layer_norm input=8x48x28x28 weight=yes grad_weight=yes grad_bias=yes dtype=float16 pass=backward",
    "gate input=8x96x28x28 gate=8x96x1x1 activation=sigmoid dtype=bfloat16 layout=last pass=backward",
    "glu input=8x510x16x16 activation=gelu dtype=float16",
    "pyramid input=2x64x46x62",
    "lookup input=2x128x46x62 dtype=float16 layout=last",
    "lookup input=2x64x46x62 layout=last pass=backward",
    "volume_lookup input=2x8x48x20x24 dtype=float16",
    "volume_lookup input=2x1x48x20x24 grad_volume=yes grad_coords=yes",
    "quantized_conv input=8x24x28x28 outputs=144 filter=1 affine=yes activation=relu6 dtype=int8 layout=last",
    "quantized_conv input=8x32x28x28 outputs=32 groups=32 filter=3 padding=1 affine=yes dtype=int8 layout=last",
};

/// The kernels that belong to no operator.
inline std::vector<Launch> sample_steps() { return pack::plan_move(std::array<pack::Piece, 1>{}, false); }

}  // namespace chanwise::testing
