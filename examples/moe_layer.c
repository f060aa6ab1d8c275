// One MoE layer on MPI ranks, with a GPU or without.
//
//   mpicc moe_layer.c $(pkg-config --cflags --libs ferro_ep) -o moe_layer
//   mpirun -n 4 ./moe_layer
#include <mpi.h>
#include <stdio.h>

// After mpi.h, it has a helper for communicators.
#include <ferro_ep.h>

enum { TOKENS = 16, HIDDEN = 64, TOPK = 2, LOCAL_EXPERTS = 4 };

static void check(ferro_ep_status status) {
  if (status == FERRO_EP_OK) return;
  fprintf(stderr, "%s\n", ferro_ep_last_error());
  MPI_Abort(MPI_COMM_WORLD, 1);
}

static ferro_ep_tensor on_host(const void* data, ferro_ep_tensor like) {
  ferro_ep_tensor tensor = ferro_ep_matrix(data, like.dtype, like.rows, like.columns);
  tensor.on_host = true;
  return tensor;
}

static void upload(ferro_ep_buffer* buffer, const void* from, ferro_ep_tensor to) {
  const ferro_ep_tensor source = on_host(from, to);
  check(ferro_ep_copy(buffer, &source, &to));
}

static void download(ferro_ep_buffer* buffer, ferro_ep_tensor from, void* to) {
  const ferro_ep_tensor destination = on_host(to, from);
  check(ferro_ep_copy(buffer, &from, &destination));
}

// Of four-byte elements, wherever the buffer runs. Closing the buffer frees it.
static ferro_ep_tensor new_tensor(ferro_ep_buffer* buffer, ferro_ep_dtype dtype, size_t rows,
                                  size_t columns) {
  void* data = NULL;
  check(ferro_ep_alloc(buffer, rows * columns * 4, false, &data));
  return ferro_ep_matrix(data, dtype, rows, columns);
}

// Expert e multiplies its rows by e + 1. An engine would run a grouped GEMM on `rows` in place.
static void run_experts(ferro_ep_buffer* buffer, ferro_ep_plan* plan, ferro_ep_tensor rows,
                        size_t first_expert) {
  size_t counts[LOCAL_EXPERTS];
  check(ferro_ep_get_counts(buffer, plan, &rows.rows, counts, LOCAL_EXPERTS));
  float *values = malloc(rows.rows * HIDDEN * sizeof *values + 1), *next = values;
  download(buffer, rows, values);
  for (size_t expert = 0; expert < LOCAL_EXPERTS; ++expert) {
    for (size_t i = 0; i < counts[expert] * HIDDEN; ++i) *next++ *= first_expert + expert + 1;
  }
  upload(buffer, values, rows);
  free(values);
}

int main(int argc, char** argv) {
  MPI_Init(&argc, &argv);
  const ferro_ep_group group = ferro_ep_mpi_group(MPI_COMM_WORLD);
  const ferro_ep_config config = {
      .size = sizeof config, .max_tokens = TOKENS, .max_hidden = HIDDEN, .max_topk = TOPK};
  ferro_ep_buffer* buffer;
  check(ferro_ep_create(&group, &config, &buffer));

  const ferro_ep_plan_spec spec = {
      .size = sizeof spec, .experts = group.ranks * LOCAL_EXPERTS, .topk = TOPK};
  ferro_ep_plan_info shape = {.size = sizeof shape};
  ferro_ep_plan* plan;
  check(ferro_ep_get_plan_info(buffer, &spec, &shape));
  check(ferro_ep_create_plan(buffer, &spec, NULL, &plan));

  // The router's output.
  float x[TOKENS][HIDDEN], weights[TOKENS][TOPK], y[TOKENS][HIDDEN];
  int32_t ids[TOKENS][TOPK];
  for (size_t token = 0; token < TOKENS; ++token) {
    for (size_t i = 0; i < HIDDEN; ++i) x[token][i] = group.rank * 1000 + token * HIDDEN + i;
    for (size_t slot = 0; slot < TOPK; ++slot) {
      ids[token][slot] = (group.rank + token * 3 + slot * 5) % spec.experts;
      weights[token][slot] = slot ? 0.25f : 0.75f;
    }
  }
  const ferro_ep_tensor tokens = new_tensor(buffer, FERRO_EP_F32, TOKENS, HIDDEN),
                        topk_idx = new_tensor(buffer, FERRO_EP_I32, TOKENS, TOPK),
                        topk_weights = new_tensor(buffer, FERRO_EP_F32, TOKENS, TOPK),
                        rows = new_tensor(buffer, FERRO_EP_F32, shape.row_budget, HIDDEN),
                        sums = new_tensor(buffer, FERRO_EP_F32, TOKENS, HIDDEN);
  upload(buffer, x, tokens);
  upload(buffer, ids, topk_idx);
  upload(buffer, weights, topk_weights);

  const ferro_ep_dispatch_args dispatch = {.size = sizeof dispatch,
                                           .topk_idx = &topk_idx,
                                           .topk_weights = &topk_weights,
                                           .tokens = &tokens,
                                           .rows = &rows};
  const ferro_ep_combine_args combine = {
      .size = sizeof combine, .rows = &rows, .sums = &sums, .is_weighted = true};
  check(ferro_ep_dispatch(buffer, plan, &dispatch, NULL));
  run_experts(buffer, plan, rows, shape.first_expert);
  check(ferro_ep_combine(buffer, plan, &combine, NULL));
  download(buffer, sums, y);

  int wrong = 0;
  for (size_t token = 0; token < TOKENS; ++token) {
    float gain = 0;
    for (size_t slot = 0; slot < TOPK; ++slot)
      gain += weights[token][slot] * (ids[token][slot] + 1);
    for (size_t i = 0; i < HIDDEN; ++i) wrong += y[token][i] != x[token][i] * gain;
  }
  ferro_ep_info info = {.size = sizeof info};
  check(ferro_ep_get_info(buffer, &info));
  printf("rank %zu on the %s: %d wrong values\n", info.rank,
         info.backend == FERRO_EP_BACKEND_CUDA ? "GPU" : "host", wrong);
  check(ferro_ep_close(buffer, &group));
  MPI_Finalize();
  return wrong != 0;
}
