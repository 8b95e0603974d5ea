#include <cstdio>
#include <gated_delta/gated_delta.hpp>
#include <vector>

int main() {
  constexpr int64_t B = 1, T = 256, H = 4, D = 64;
  std::vector<float> qk(B * T * H * D, 0.125F), v(qk.size(), 3), o(qk.size()), S(B * H * D * D);
  std::vector<float> g(B * T * H, -0.01F), beta(g.size(), 1);
  gated_delta::chunk_gated_delta_rule({qk.data(), {B, T, H, D}}, {qk.data(), {B, T, H, D}},
                                      {v.data(), {B, T, H, D}}, {g.data(), {B, T, H}},
                                      {beta.data(), {B, T, H}}, {o.data(), {B, T, H, D}},
                                      {.scale = 1, .final_state = {S.data(), {B, H, D, D}}});
  std::printf("o = %.3f\n", o.back());  // 3.000: a unit key reads back what it wrote
}
