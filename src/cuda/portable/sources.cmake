target_sources(gdn_cuda PRIVATE
  portable/backward.cu
  portable/chunk_cumsum.cu
  portable/chunk_fwd_h.cu
  portable/chunk_fwd_o.cu
  portable/chunk_wy_matrix.cu
  portable/forward.cu
  portable/forward_bfloat16.cu
  portable/forward_float16.cu
  portable/forward_split.cu
  portable/gate_sums.cu
  portable/operand.cu
  portable/recompute_w_u.cu
  portable/reverse_scan.cu
  portable/segment_gradients.cu)
