"""Names from an H200 and from public traces of other GPUs, or built as those are. The traits are model-labelled."""

import pytest

from gputop.cuda.trace.kinds import KernelTraits, traits_of


def cutlass(name):
    return f"_ZN7cutlass7Kernel2I{len(name)}{name}EEvNT_6ParamsE"


NAMES = {
    KernelTraits("matmul"): [
        "nvjet_tst_128x256_64x4_2x1_v_bz_coopA_TNT",
        "nvjet_sss_tf32_128x256_TNT",
        "sm90_xmma_gemm_f32f32_tf32f32_f32_tn_n_tilesize64x64x32_warpgroupsize1x1x1",
        "ampere_bf16_s16816gemm_bf16_256x128_ldg8_f2f_stages_32x3_tn",
        "volta_h884gemm_128x128_ldg8_nn",
        "volta_fp16_sgemm_fp16_128x128_nt",
        cutlass("cutlass_80_tensorop_bf16_s16816gemm_relu_bf16_256x128_32x3_tn_align8"),
        cutlass("cutlass_80_wmma_tensorop_bf16_s161616gemm_bf16_16x16_64x1_tn_align8"),
        cutlass("cutlass_80_tensorop_s1688gemm_128x256_16x3_nn_align4"),
        cutlass("cutlass_80_tensorop_s1688bf16gemm_256x128_16x3_nn_align4"),
        "gemm_fusion_dot_general_744",
        "triton_tem_fused_addmm_3",
        "_ZN43_GLOBAL__N__1f64c8a0_10_fusedgemm_cu_9f978f636kernelEv",  # made up: a file's name and its hash
    ],
    KernelTraits("matmul", leaves_out_tensor_cores=True): [
        "ampere_sgemm_64x32_sliced1x4_tn",
        "volta_sgemm_128x64_nn",
        "sm80_xmma_gemm_f32f32_f32f32_f32_nn_n_tilesize256x128x8_stage3_warpsize4x2x1_ffma_aligna4_alignc4",
        cutlass("cutlass_80_simt_sgemm_256x128_8x4_nn_align1"),
    ],
    KernelTraits("matmul", is_unaligned=True): [
        cutlass("cutlass_75_tensorop_bf16_s1688gemm_bf16_128x128_tn_align1"),
        cutlass("cutlass_80_tensorop_f16_s16816gemm_relu_f16_128x128_32x4_tn_align4"),
        cutlass("cutlass_80_tensorop_s16816gemm_bf16_64x64_64x6_nt_align2"),
        cutlass("cutlass_80_tensorop_s1688gemm_64x64_16x6_tn_align1"),
        cutlass("cutlass_80_tensorop_s1688bf16gemm_64x64_16x6_tn_align1"),
    ],
    KernelTraits("matmul", is_fp64=True): [
        cutlass("cutlass_80_tensorop_d884gemm_32x64_16x4_nt_align1"),
        "sm90_xmma_gemm_f64f64_f64f64_f64_nn_n_tilesize128x64x16_stage3_warpsize2x2x1_tensor16x8x8",
        "volta_dgemm_128x64_nn",
    ],
    KernelTraits("convolution"): [
        "sm90_xmma_fprop_implicit_gemm_f32f32_tf32f32_f32_nhwckrsc_nhwc",
        cutlass("cutlass_tensorop_s1688fprop_optimized_tf32_256x64_16x4_nhwc_align4"),
        "volta_fp16_s884cudnn_fp16_256x128_ldg8_relu_f2f_exp_small_nhwc2nchw_tn_v1",
        "turing_fp16_s1688cudnn_fp16_128x128_ldg8_relu_f2f_exp_medium_nhwc_gelu_tn_v1",
        "_Z23implicit_convolve_sgemmI13__nv_bfloat16S0_Li128ELi6ELi7ELi3ELi3ELi5ELi1ELb0ELb0ELb1EEviiiPKT_",
    ],
    KernelTraits("convolution", leaves_out_tensor_cores=True): [
        "volta_scudnn_winograd_128x128_ldg1_ldg4_relu_tile148t_nt_v1",
        "_Z23implicit_convolve_sgemmIffLi1024ELi5ELi5ELi3ELi3ELi3ELi1ELb0ELb1ELb1EEviiiPKT_",
    ],
    KernelTraits("convolution", is_fp64=True): ["_Z23implicit_convolve_sgemmIddLi1024ELi5ELi5ELi3ELi3ELi3ELi1EEviii"],
    KernelTraits("attention"): [
        "_Z39fmha_cutlassF_f32_aligned_64x64_rf_sm80N22PyTorchMemEffAttention15AttentionKernelIfN7cutlass4arch4Sm80E",
        "cudnn_generated_fort_native_sdpa_sm90_flash_fprop_wgmma_f16_knob_7_64x128x128_4x1x1_cga1x1x1_kernel0_0",
    ],
    KernelTraits("fused"): [
        "triton_poi_fused__scaled_dot_product_flash_attention_3",
        "triton_red_fused_add_addmm_native_layer_norm_view_7",
        "input_convert_reduce_fusion",
        "loop_add_fusion_3",
    ],
    KernelTraits("communication"): [
        "_Z40ncclDevKernel_AllReduce_Sum_bf16_RING_LL24ncclDevKernelArgsStorageILm4096EE",
        "_ZN4vllm26cross_device_reduce_1stageI13__nv_bfloat16Li2EEEvPNS_8RankDataE",
    ],
    KernelTraits("layout"): ["_ZN5cudnn19engines_precompiled16nchwToNhwcKernelI13__nv_bfloat16S2_fLb0ELb1E"],
    KernelTraits("softmax"): ["_ZN43_GLOBAL__N__b6de9c8c_10_SoftMax_cu_9f978f6320softmax_warp_forwardIN3c108BFloat16E"],
    KernelTraits("normalization"): ["_ZN2at6native47batch_norm_backward_reduce_channels_last_kernelILi4E"],
    KernelTraits("optimizer"): ["_ZN2at6native25multi_tensor_apply_kernelINS1_32FusedOptimizerTensorListMetadataILi4E"],
    KernelTraits("indexing"): ["_ZN2at6native24index_elementwise_kernelILi128ELi4EZNS0_16gpu_index_kernelI"],
    KernelTraits("reduction"): ["_ZN2at6native13reduce_kernelILi128ELi4ENS0_8ReduceOpId", "cupy_sum"],
    KernelTraits("elementwise"): ["_ZN2at6native29vectorized_elementwise_kernelILi2E", "cupy_add__float64_float64"],
    KernelTraits("fft"): ["_Z14vector_fft_c2rILj4096E3EPTIJLj32EEELj1ELj3E"],
    KernelTraits("other"): ["_Z20nhwcAddPaddingKernelI13__nv_bfloat16S0_fLb1EEviiiiS7_N5cudnn15reduced_divisorES9_S9_"],
}


@pytest.mark.parametrize("traits", NAMES, ids=lambda traits: "-".join(map(str, traits)))
def test_what_a_name_says(traits):
    assert {name: traits_of(name) for name in NAMES[traits]} == dict.fromkeys(NAMES[traits], traits)
