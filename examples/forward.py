import torch

from gated_delta import chunk_gated_delta_rule

device = "cuda" if torch.cuda.is_available() else "cpu"
q, k, v = torch.randn(3, 1, 256, 4, 128, device=device, dtype=torch.bfloat16)  # [B, T, H, 128]
g = -0.1 * torch.rand(1, 256, 4, device=device)  # the log of each token's decay
beta = torch.rand(1, 256, 4, device=device)
o, state = chunk_gated_delta_rule(
    q, k, v, g, beta, output_final_state=True, use_qk_l2norm_in_kernel=True
)
print(o.shape)  # torch.Size([1, 256, 4, 128])
