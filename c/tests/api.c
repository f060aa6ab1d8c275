// Calls every function of the C library, on a GPU if there is one. The conformance suite checks the
// engine's results in depth; this checks that each argument reaches it.
#include "harness.h"

// Each rank has two tokens and two experts. Token t of rank r holds 10 r + t + 1.
enum { TOKENS = 2, HIDDEN = 128, TOPK = 2, EXPERTS = 4, ROWS = RANKS * TOKENS * TOPK };
static const int32_t IDS[TOKENS][TOPK] = {{0, 2}, {3, -1}};
static const float WEIGHTS[TOKENS][TOPK] = {{2, 3}, {5, 7}};

static const ferro_ep_config CONFIG = {.size = sizeof CONFIG,
                                       .max_tokens = TOKENS,
                                       .max_hidden = HIDDEN,
                                       .max_topk = TOPK,
                                       .heap_bytes = 1 << 20,
                                       .on_failure = FERRO_EP_ON_FAILURE_QUIET,
                                       .timeout_seconds = 2};
static const ferro_ep_plan_spec SPEC = {.size = sizeof SPEC, .experts = EXPERTS, .topk = TOPK};

typedef struct {
  const ferro_ep_group* group;
  ferro_ep_buffer* buffer;
  ferro_ep_plan* plan;
  ferro_ep_tensor ids, weights, tokens, rows, sums;
  ferro_ep_dispatch_args dispatch;
  ferro_ep_combine_args combine;
  float first;  // the value of this rank's first token
} Layer;

static void prepare(Layer* it, const ferro_ep_group* group, ferro_ep_buffer* buffer) {
  float x[TOKENS][HIDDEN];
  for (size_t i = 0; i < TOKENS * HIDDEN; ++i)
    x[i / HIDDEN][i % HIDDEN] = 10 * group->rank + i / HIDDEN + 1;
  *it = (Layer){.group = group, .buffer = buffer, .first = x[0][0]};
  OK(ferro_ep_create_plan(buffer, &SPEC, NULL, &it->plan));
  it->ids = tensor_of(buffer, FERRO_EP_I32, TOKENS, TOPK, IDS);
  it->weights = tensor_of(buffer, FERRO_EP_F32, TOKENS, TOPK, WEIGHTS);
  it->tokens = tensor_of(buffer, FERRO_EP_F32, TOKENS, HIDDEN, x);
  it->rows = tensor_of(buffer, FERRO_EP_F32, ROWS, HIDDEN, NULL);
  it->sums = tensor_of(buffer, FERRO_EP_F32, TOKENS, HIDDEN, NULL);
  it->dispatch = (ferro_ep_dispatch_args){.size = sizeof it->dispatch,
                                          .topk_idx = &it->ids,
                                          .topk_weights = &it->weights,
                                          .tokens = &it->tokens,
                                          .rows = &it->rows};
  it->combine = (ferro_ep_combine_args){
      .size = sizeof it->combine, .rows = &it->rows, .sums = &it->sums, .is_weighted = true};
}

static void round_trip(Layer* it, float gain) {
  OK(ferro_ep_dispatch(it->buffer, it->plan, &it->dispatch, NULL));
  OK(ferro_ep_combine(it->buffer, it->plan, &it->combine, NULL));
  REQUIRE(float_at(it->buffer, it->sums, 0, 9) == gain * it->first);
}

static void bad_arguments(Layer* it) {
  ferro_ep_buffer *buffer = it->buffer, *other;
  FAILS(ferro_ep_poll(NULL), INVALID, "buffer is null");
  FAILS(ferro_ep_poll((ferro_ep_buffer*)it->plan), INVALID, "buffer is null");
  FAILS(ferro_ep_dispatch(buffer, NULL, &it->dispatch, NULL), INVALID, "plan is null");
  FAILS(ferro_ep_dispatch(buffer, it->plan, NULL, NULL), INVALID, "arguments is null");
  FAILS(ferro_ep_get_info(buffer, &(ferro_ep_info){0}), INVALID, "sizeof");
  FAILS(ferro_ep_free(buffer, &other), INVALID, "no allocation");
  FAILS(ferro_ep_create(NULL, &CONFIG, &other), INVALID, "group is null");

  const ferro_ep_tensor tokens = it->tokens;
  it->tokens.dtype = 99;
  FAILS(ferro_ep_dispatch(buffer, it->plan, &it->dispatch, NULL), INVALID, "dtype of tokens is 99");
  it->tokens = ferro_ep_matrix(NULL, FERRO_EP_F32, TOKENS, HIDDEN);
  FAILS(ferro_ep_dispatch(buffer, it->plan, &it->dispatch, NULL), INVALID, "data of tokens");
  it->tokens = tokens, it->tokens.rows = SIZE_MAX;
  FAILS(ferro_ep_dispatch(buffer, it->plan, &it->dispatch, NULL), INVALID, "");
  FAILS(ferro_ep_copy(buffer, &it->tokens, &it->tokens), INVALID, "");
  it->tokens = tokens;

  // One rank's refusal reaches the other.
  ferro_ep_config config = CONFIG;
  config.network = it->group->rank ? "pigeon" : NULL;
  REQUIRE(ferro_ep_create(it->group, &config, &other) && strstr(ferro_ep_last_error(), "pigeon"));
}

static void structures_of_other_versions(Layer* it) {
  struct {
    ferro_ep_plan_spec spec;
    size_t later;
  } newer = {SPEC, 0};
  newer.spec.size = sizeof newer;
  ferro_ep_plan_info older = {.size = offsetof(ferro_ep_plan_info, first_expert),
                              .first_expert = 77};
  OK(ferro_ep_get_plan_info(it->buffer, &newer.spec, &older));
  REQUIRE(older.row_budget == ROWS && older.first_expert == 77);
  newer.later = 1;
  FAILS(ferro_ep_get_plan_info(it->buffer, &newer.spec, &older), INVALID, "does not have");
  newer.spec.size = offsetof(ferro_ep_plan_spec, is_compact), newer.spec.row_budget = 1;
  OK(ferro_ep_get_plan_info(it->buffer, &newer.spec, &older));
  REQUIRE(older.row_budget == ROWS);
}

static void halves_and_backward(Layer* it) {
  ferro_ep_buffer* buffer = it->buffer;
  const ferro_ep_tensor grad_rows = tensor_of(buffer, FERRO_EP_F32, ROWS, HIDDEN, NULL),
                        slots = tensor_of(buffer, FERRO_EP_F32, TOKENS, TOPK, NULL);
  ferro_ep_pending* pending;
  OK(ferro_ep_dispatch(buffer, it->plan, &it->dispatch, &pending));
  FAILS(ferro_ep_destroy_plan(buffer, it->plan), INVALID, "pending");
  OK(ferro_ep_finish(buffer, pending));
  FAILS(ferro_ep_finish(buffer, pending), INVALID, "has ended");
  ferro_ep_combine_args biased = it->combine;
  biased.biases[1] = &it->tokens;
  OK(ferro_ep_combine(buffer, it->plan, &biased, &pending));
  OK(ferro_ep_finish(buffer, pending));
  REQUIRE(float_at(buffer, it->sums, 1, 0) == 6 * (it->first + 1));

  OK(ferro_ep_combine_backward(buffer, it->plan, &it->tokens, &it->rows, &grad_rows, &slots));
  REQUIRE(float_at(buffer, slots, 0, 1) == HIDDEN * it->first * it->first);
  REQUIRE(float_at(buffer, grad_rows, 1, 0) == 11 * (it->group->rank ? 3 : 2));
  ferro_ep_tensor table = {.size = sizeof table};
  OK(ferro_ep_get_table(buffer, it->plan, FERRO_EP_TABLE_WEIGHTS, &table));
  OK(ferro_ep_combine_weights(buffer, it->plan, &table, &slots));
  REQUIRE(float_at(buffer, slots, 1, 0) == 5 && float_at(buffer, slots, 1, 1) == 0);
  FAILS(ferro_ep_get_table(buffer, it->plan, FERRO_EP_TABLE_TOPK_IDX, &table), INVALID, "compact");
}

static void a_compact_plan_in_own_memory(Layer* it) {
  ferro_ep_plan_spec spec = SPEC;
  spec.is_compact = true;
  ferro_ep_plan_info info = {.size = sizeof info};
  OK(ferro_ep_get_plan_info(it->buffer, &spec, &info));
  REQUIRE(info.first_expert == 2 * it->group->rank && info.local_experts == 2);
  ferro_ep_plan* plan;
  OK(ferro_ep_create_plan(it->buffer, &spec,
                          tensor_of(it->buffer, FERRO_EP_U8, info.bytes, 1, NULL).data, &plan));
  size_t rows, counts[3] = {9, 9, 9};
  OK(ferro_ep_route(it->buffer, plan, &it->ids, NULL));
  OK(ferro_ep_get_counts(it->buffer, plan, &rows, counts, 3));
  REQUIRE(rows == 2 + 2 * it->group->rank && counts[1] == 2 * it->group->rank && counts[2] == 9);
  const ferro_ep_dispatch_args planned = {
      .size = sizeof planned, .tokens = &it->tokens, .rows = &it->rows};
  OK(ferro_ep_dispatch(it->buffer, plan, &planned, NULL));
  REQUIRE(float_at(it->buffer, it->rows, rows - 1, 0) == 11 + it->group->rank);
  ferro_ep_tensor table = {.size = sizeof table};
  OK(ferro_ep_get_table(it->buffer, plan, FERRO_EP_TABLE_TOPK_IDX, &table));
  REQUIRE(int_at(it->buffer, table, 0, 0) == (it->group->rank ? -1 : 0));
  OK(ferro_ep_destroy_plan(it->buffer, plan));
  FAILS(ferro_ep_route(it->buffer, plan, &it->ids, NULL), INVALID, "has ended");
}

// The first row of each rank is rank 0's first token, which is all ones.
static void quantized_rows(Layer* it) {
  const struct {
    ferro_ep_format format;
    ferro_ep_scale_order order;
    uint8_t value, scale;
  } cases[] = {{FERRO_EP_FORMAT_FP8, 0, 0x7e, 0x25},
               {FERRO_EP_FORMAT_FP8_POWER_OF_TWO, 0, 0x78, 0},
               {FERRO_EP_FORMAT_FP8_UE8M0, 0, 0x78, 119},
               {FERRO_EP_FORMAT_MXFP8, FERRO_EP_SCALES_IN_TILES, 0x78, 119},
               {FERRO_EP_FORMAT_NVFP4, 0, 0x77, 0x38}};
  const ferro_ep_tensor six = tensor_of(it->buffer, FERRO_EP_F32, 1, 1, &(float){6});
  for (size_t i = 0; i < sizeof cases / sizeof *cases; ++i) {
    ferro_ep_format_info info = {.size = sizeof info};
    OK(ferro_ep_get_format_info(cases[i].format, HIDDEN, &info));
    const ferro_ep_tensor rows = tensor_of(it->buffer, FERRO_EP_U8, ROWS, info.row_bytes, NULL),
                          scales = tensor_of(it->buffer, info.scale_dtype, 128, info.scales, NULL);
    ferro_ep_dispatch_args args = it->dispatch;
    args.quantize = cases[i].format, args.scale_order = cases[i].order;
    args.rows = &rows, args.row_scales = &scales;
    args.global_scale = cases[i].format == FERRO_EP_FORMAT_NVFP4 ? &six : NULL;
    OK(ferro_ep_dispatch(it->buffer, it->plan, &args, NULL));
    REQUIRE(*(const uint8_t*)read_tensor(it->buffer, rows) == cases[i].value);
    REQUIRE(*(const uint8_t*)read_tensor(it->buffer, scales) == cases[i].scale);
  }
  const ferro_ep_tensor scales = tensor_of(it->buffer, FERRO_EP_F32, ROWS, TOPK, NULL);
  ferro_ep_dispatch_args scaled = it->dispatch;
  scaled.token_scales = &it->weights, scaled.row_scales = &scales;
  OK(ferro_ep_dispatch(it->buffer, it->plan, &scaled, NULL));
  REQUIRE(float_at(it->buffer, scales, 0, 1) == WEIGHTS[0][1]);
}

// All slots name expert 0, so rank 1 takes half of them as a replica.
static void replicas(Layer* it) {
  ferro_ep_buffer* buffer = it->buffer;
  const size_t rank = it->group->rank;
  const ferro_ep_tensor hot = tensor_of(buffer, FERRO_EP_I32, TOKENS, TOPK, (int32_t[4]){0}),
                        physical = tensor_of(buffer, FERRO_EP_I32, TOKENS, TOPK, NULL),
                        mapping = tensor_of(buffer, FERRO_EP_I32, RANKS, 1, NULL),
                        spares = tensor_of(buffer, FERRO_EP_F32, 1, HIDDEN, NULL),
                        placement =
                            tensor_of(buffer, FERRO_EP_I32, RANKS, 2, (int32_t[]){3, 2, 1, 0}),
                        owned = tensor_of(buffer, FERRO_EP_F32, 2, HIDDEN, NULL);
  ferro_ep_balancer* balancer;
  OK(ferro_ep_copy(buffer, &it->tokens, &owned));
  OK(ferro_ep_create_balancer(buffer, EXPERTS, &balancer));
  meet();
  OK(ferro_ep_plan_replicas(buffer, balancer, false, 1, &hot, &physical, &mapping));
  REQUIRE(int_at(buffer, mapping, 0, 0) == -1 && int_at(buffer, mapping, 1, 0) == 0);
  REQUIRE(int_at(buffer, physical, 0, 0) == (rank ? 5 : 0));
  OK(ferro_ep_copy_weights(buffer, &owned, &spares, &mapping));
  OK(ferro_ep_sum_gradients(buffer, &owned, &spares, &mapping));
  REQUIRE(float_at(buffer, owned, 0, 0) == (rank ? 11 : 2));
  OK(ferro_ep_place(buffer, balancer, &placement, &hot, &physical));
  REQUIRE(int_at(buffer, physical, 1, 1) == 3);
  meet();
  OK(ferro_ep_destroy_balancer(buffer, balancer));
  meet();
}

static void shared_memory_and_sleep(Layer* it) {
  void* const ordinary = it->rows.data;
  ferro_ep_region* region;
  FAILS(ferro_ep_alloc(it->buffer, 8 << 20, true, &it->rows.data), RESOURCE, "heap");
  OK(ferro_ep_grow_heap(it->buffer, it->group, 8 << 20));
  OK(ferro_ep_alloc(it->buffer, 8 << 20, true, &it->rows.data));
  OK(ferro_ep_register(it->buffer, it->group, NULL, 0, &region));
  round_trip(it, 5);
  FAILS(ferro_ep_suspend(it->buffer, it->group), INVALID, "would lose");
  OK(ferro_ep_unregister(it->buffer, it->group, region));
  OK(ferro_ep_free(it->buffer, it->rows.data));
  OK(ferro_ep_shrink_heap(it->buffer, it->group));
  it->rows.data = ordinary;

  ferro_ep_info info = {.size = sizeof info};
  OK(ferro_ep_suspend(it->buffer, it->group));
  OK(ferro_ep_get_info(it->buffer, &info));
  REQUIRE(info.is_suspended && info.ranks == RANKS && info.domain_ranks == RANKS);
  FAILS(ferro_ep_dispatch(it->buffer, it->plan, &it->dispatch, NULL), INVALID, "suspended");
  OK(ferro_ep_resume(it->buffer, it->group));
  OK(ferro_ep_set_sms(it->buffer, 2));
  OK(ferro_ep_get_info(it->buffer, &info));
  REQUIRE(info.sms == (info.backend == FERRO_EP_BACKEND_CUDA ? 2 : 0));
  round_trip(it, 5);
}

static void a_rank_is_masked_lost_and_replaced(Layer* it) {
  const ferro_ep_group* group = it->group;
  const ferro_ep_tensor masks = tensor_of(it->buffer, FERRO_EP_I32, RANKS, 1, NULL);
  if (group->rank == 0) {
    OK(ferro_ep_mask(it->buffer, 1, false));
    round_trip(it, 2);
    OK(ferro_ep_copy_masks(it->buffer, &masks));
    REQUIRE(int_at(it->buffer, masks, 0, 0) == 0 && int_at(it->buffer, masks, 1, 0) == 1);
  }
  OK(ferro_ep_regroup(it->buffer, group));
  round_trip(it, 5);

  meet();
  ferro_ep_buffer* buffer = it->buffer;
  if (group->rank == 0) {
    size_t missing = 0;
    const ferro_ep_status status = ferro_ep_dispatch(buffer, it->plan, &it->dispatch, NULL);
    FAILS(status ? status : ferro_ep_synchronize(buffer), TIMEOUT, "rank 1");
    REQUIRE(ferro_ep_last_missing_ranks(&missing, 1) == 1 && missing == 1);
    meet();
    OK(ferro_ep_regroup(buffer, group));
  } else {
    meet();
    OK(ferro_ep_close(buffer, NULL));
    FAILS(ferro_ep_close(buffer, NULL), INVALID, "has ended");
    OK(ferro_ep_join(group, &CONFIG, 1, RANKS, &buffer));
  }
  prepare(it, group, buffer);
  round_trip(it, 5);
}

static void* run(void* group) {
  Layer it;
  ferro_ep_buffer* buffer;
  OK(ferro_ep_create(group, &CONFIG, &buffer));
  prepare(&it, group, buffer);
  round_trip(&it, 5);
  uint64_t rows[3] = {9, 9, 9};
  ferro_ep_counters counters = {.size = sizeof counters, .rows_by_expert = rows, .experts = 2};
  OK(ferro_ep_get_counters(buffer, &counters));
  REQUIRE(rows[0] == 2 && rows[1] == 2 * it.group->rank && rows[2] == 9 && counters.remote_bytes);

  bad_arguments(&it);
  structures_of_other_versions(&it);
  halves_and_backward(&it);
  a_compact_plan_in_own_memory(&it);
  quantized_rows(&it);
  replicas(&it);
  shared_memory_and_sleep(&it);
  a_rank_is_masked_lost_and_replaced(&it);
  OK(ferro_ep_poll(it.buffer));
  OK(ferro_ep_close(it.buffer, group));
  return NULL;
}

static int32_t call_back_and_fail(void* status, const void* own, void* all, size_t bytes,
                                  double timeout, bool* missing) {
  (void)own, (void)all, (void)bytes, (void)timeout;
  *(ferro_ep_status*)status = ferro_ep_poll(NULL);
  REQUIRE(strstr(ferro_ep_last_error(), "callback"));
  missing[2] = true;
  return 1;
}

int main(void) {
  ferro_ep_status inner = FERRO_EP_OK;
  ferro_ep_buffer* buffer;
  const ferro_ep_group broken = {sizeof broken, 0, 3, call_back_and_fail, &inner, 1};
  FAILS(ferro_ep_create(&broken, &CONFIG, &buffer), TIMEOUT, "rank 2");
  REQUIRE(inner == FERRO_EP_ERROR_INVALID);
  on_ranks(run);
  puts("every check passed");
}
