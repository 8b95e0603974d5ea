/* One head and two tokens on the CPU: plan, provide the workspace, run. */
#include <gated_delta/gated_delta.h>
#include <stdio.h>
#include <stdlib.h>

int main(void) {
  /* Both tokens have the same key, and the second moves its value halfway from 4 to 8. */
  float qk[] = {1, 0, 1, 0}, v[] = {4, 8}, beta[] = {1, 0.5F}, o[2];
  const float scale = 1;
  const gdn_tensor keys = {qk, GDN_FLOAT32, GDN_DEVICE_CPU, 4, {1, 2, 1, 2}, {4, 2, 2, 1}};
  const gdn_tensor values = {v, GDN_FLOAT32, GDN_DEVICE_CPU, 4, {1, 2, 1, 1}, {2, 1, 1, 1}};
  const gdn_tensor betas = {beta, GDN_FLOAT32, GDN_DEVICE_CPU, 3, {1, 2, 1}, {2, 1, 1}};
  const gdn_tensor output = {o, GDN_FLOAT32, GDN_DEVICE_CPU, 4, {1, 2, 1, 1}, {2, 1, 1, 1}};
  const gdn_chunk_gated_delta_rule_args args = {.struct_size = sizeof args,
                                                .q = &keys,
                                                .k = &keys,
                                                .v = &values,
                                                .beta = &betas,
                                                .o = &output,
                                                .scale = &scale};
  gdn_context context = {.struct_size = sizeof context};
  gdn_plan plan = {.struct_size = sizeof plan};

  gdn_status status = gdn_chunk_gated_delta_rule_plan(&args, &context, &plan);
  if (status == GDN_OK) {
    context.workspace = malloc(plan.workspace_bytes);
    context.workspace_bytes = plan.workspace_bytes;
    status = gdn_chunk_gated_delta_rule(&args, &context);
    free(context.workspace);
  }
  if (status != GDN_OK) {
    fprintf(stderr, "%s\n", gdn_last_error());
    return EXIT_FAILURE;
  }
  printf("o = %.3f, %.3f on %s\n", o[0], o[1], gdn_backend_name(plan.backend));
  return EXIT_SUCCESS;
}
