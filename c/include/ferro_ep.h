// FerroEP: dispatch and combine for Mixture-of-Experts layers.
//
// - A structure starts with its `size`, which the caller sets to its sizeof, in outputs too. Zero or
//   null in any other field asks for the default, so start from a zeroed structure.
// - A pointer is null, or valid for its type. Structures are read during the call. A tensor's data
//   stays allocated, and is otherwise left alone, until the call has ended on its stream.
// - Null where it has no documented meaning is an error, and so is a stale handle.
// - Calls that take a group are collective over it. Those that route, move rows or choose replicas
//   are collective over the buffer's ranks. All ranks make those in the same order.
// - On a GPU, what the ranks find out while they work is returned by the next call that waits or
//   polls. After a timeout, a mismatch or being masked, calls fail until the ranks regroup.
// - Any thread may call. Calls on one buffer take turns.
// - Include <mpi.h> first to get `ferro_ep_mpi_group`.

#pragma once

// Generated from c/src. To change it, edit those files and run `make header`.

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

// The working memory for choosing replicas.
typedef struct ferro_ep_balancer ferro_ep_balancer;

// One rank's end of an expert group.
typedef struct ferro_ep_buffer ferro_ep_buffer;

// A split call between its two phases.
typedef struct ferro_ep_pending ferro_ep_pending;

// Where every row of one routing goes.
typedef struct ferro_ep_plan ferro_ep_plan;

// Memory of the caller's that all ranks can see.
typedef struct ferro_ep_region ferro_ep_region;

// `FERRO_EP_OK`, or why a call failed. `ferro_ep_last_error` gives the cause and the remedy.
typedef uint32_t ferro_ep_status;

// The processes or threads that make a collective call. It is used only during that call.
typedef struct ferro_ep_group {
  // `sizeof` this structure.
  size_t size;
  // The caller's place in the group, from 0.
  size_t rank;
  // How many there are.
  size_t ranks;
  // Writes each rank's `bytes` at `own` to `all`, in rank order, and returns 0.
  //
  // It should give up after `timeout_seconds`. After any failure it returns another value, and
  // sets the elements of `missing`, one for each rank, that it knows to be absent.
  int32_t (*all_gather)(void *context,
                        const void *own,
                        void *all,
                        size_t bytes,
                        double timeout_seconds,
                        bool *missing);
  // It is passed on to `all_gather`.
  void *context;
  // The deadline of each all-gather. By default 100.
  double timeout_seconds;
} ferro_ep_group;

// Where the rows lie. By default on a GPU if there is one, else on the host.
typedef uint32_t ferro_ep_backend;

// The protocol, on which no result depends. By default latency, for up to 256 tokens.
typedef uint32_t ferro_ep_mode;

// What happens to a failure of the ranks' work beside being returned. By default it is written to
// stderr, even if nobody calls again.
typedef uint32_t ferro_ep_on_failure;

// The Rust crate's `Config`, whose docs describe each option in full.
typedef struct ferro_ep_config {
  // `sizeof` this structure.
  size_t size;
  // The most tokens that a rank dispatches at once.
  size_t max_tokens;
  // The most channels of a token.
  size_t max_hidden;
  // The most experts that a token names.
  size_t max_topk;
  // The capacity for shared allocations.
  size_t heap_bytes;
  // Forces a backend.
  ferro_ep_backend backend;
  // Forces a protocol.
  ferro_ep_mode mode;
  // See its type.
  ferro_ep_on_failure on_failure;
  // In latency mode, masks a rank that misses the deadline, and carries on.
  bool mask_missing;
  // Allows that on fabric and legacy handles, where a rank's death may fault the others.
  bool mask_with_any_handle;
  // Whether `device` is set. By default it is the GPU of the current context, or else follows
  // the local rank.
  bool has_device;
  // Whether `lag` is set.
  bool has_lag;
  // A CUDA ordinal.
  size_t device;
  // The most SMs that the kernels hold. By default 16.
  size_t sms;
  // The warps of an SM in the throughput protocol.
  size_t warps;
  // The tokens between two of its signals.
  size_t chunk_tokens;
  // The chunks by which sending runs ahead of receiving.
  size_t lag;
  // The size of its staging ring.
  size_t ring_bytes;
  // Forces how memory is shared: "fabric", "fd" or "legacy".
  const char *handle;
  // Forces what carries rows between NVLink domains: "libfabric" or "verbs".
  const char *network;
  // Makes virtual NVLink domains: "nolocal" or "vnode:N".
  const char *topology;
  // The deadline of every wait for another rank in a call. By default 100.
  double timeout_seconds;
} ferro_ep_config;

// What `ferro_ep_get_info` fills in.
typedef struct ferro_ep_info {
  // `sizeof` this structure.
  size_t size;
  // This rank.
  size_t rank;
  // How many there are, absent ones included.
  size_t ranks;
  // The backend in use.
  ferro_ep_backend backend;
  // The protocol that the last call took.
  ferro_ep_mode mode;
  // Whether the buffer has given back its memory.
  bool is_suspended;
  // The CUDA ordinal, on a GPU.
  size_t device;
  // The SM budget, on a GPU.
  size_t sms;
  // This rank's NVLink domain, from 0.
  size_t domain;
  // The ranks of that domain.
  size_t domain_ranks;
  // What the buffer keeps for flags and staging.
  size_t staging_bytes;
} ferro_ep_info;

// One rank's sums over a buffer's life, replays of graphs included. The caller points the two
// arrays to memory of its own, or leaves them null.
typedef struct ferro_ep_counters {
  // `sizeof` this structure.
  size_t size;
  // The slots that were routed to each of this rank's experts.
  uint64_t *rows_by_expert;
  // The length of that array.
  size_t experts;
  // How long each rank has held up this rank's calls.
  double *seconds_waited_by_peer;
  // The length of that array.
  size_t ranks;
  // Rows and scales that were read from or written to other ranks of this NVLink domain.
  uint64_t remote_bytes;
  // Rows and scales that were sent to other domains.
  uint64_t network_bytes;
} ferro_ep_counters;

// What dispatch quantizes to. The Rust crate's `ScaleFormat` defines the bits.
typedef uint32_t ferro_ep_format;

// The type of a tensor's elements.
typedef uint32_t ferro_ep_dtype;

// What `ferro_ep_get_format_info` fills in.
typedef struct ferro_ep_format_info {
  // `sizeof` this structure.
  size_t size;
  // The U8 columns of a quantized row.
  size_t row_bytes;
  // The type of its scales.
  ferro_ep_dtype scale_dtype;
  // How many it has.
  size_t scales;
} ferro_ep_format_info;

// A matrix in any memory of the buffer's backend. `ferro_ep_matrix` fills one in.
//
// Rows that travel are contiguous, start on 16 bytes, and are a multiple of 16 bytes long.
typedef struct ferro_ep_tensor {
  // `sizeof` this structure.
  size_t size;
  // The first element.
  void *data;
  // The type of the elements.
  ferro_ep_dtype dtype;
  // It lies in host memory even if the buffer is on a GPU. Only `ferro_ep_copy` takes that.
  bool on_host;
  // The number of rows.
  size_t rows;
  // The elements of a row.
  size_t columns;
  // In elements. By default `columns`.
  size_t row_stride;
  // In elements. By default 1.
  size_t column_stride;
} ferro_ep_tensor;

// How received scales lie. By default as their strides say.
typedef uint32_t ferro_ep_scale_order;

// The arguments of `ferro_ep_dispatch`.
typedef struct ferro_ep_dispatch_args {
  // `sizeof` this structure.
  size_t size;
  // I32 or I64 `[tokens, topk]`, with -1 for no expert. Without it, the tokens follow the plan's
  // last routing, which is the backward pass of an unweighted combine.
  const struct ferro_ep_tensor *topk_idx;
  // F32 `[tokens, topk]`. By default all are 1.
  const struct ferro_ep_tensor *topk_weights;
  // `[tokens, hidden]`.
  const struct ferro_ep_tensor *tokens;
  // `[tokens, any]`, if the tokens are quantized already. Both then arrive bit for bit.
  const struct ferro_ep_tensor *token_scales;
  // Quantizes the tokens on their way.
  ferro_ep_format quantize;
  // How `row_scales` lie.
  ferro_ep_scale_order scale_order;
  // F32 `[1, 1]`, by which NVFP4 multiplies the tokens first. By default 1.
  const struct ferro_ep_tensor *global_scale;
  // The output. Rows past the plan's count are left alone.
  const struct ferro_ep_tensor *rows;
  // The output's scales, if the tokens have or get any.
  const struct ferro_ep_tensor *row_scales;
} ferro_ep_dispatch_args;

// The arguments of `ferro_ep_combine`. The Rust crate's `Sum` defines the order of the additions.
typedef struct ferro_ep_combine_args {
  // `sizeof` this structure.
  size_t size;
  // The experts' results, in the plan's layout: BF16, F16 or F32.
  const struct ferro_ep_tensor *rows;
  // The output, `[tokens, hidden]`. A failure fills it with NaN.
  const struct ferro_ep_tensor *sums;
  // Applies the weights that the plan was routed with. Not for a compact plan.
  bool is_weighted;
  // Sends every expert's row, so that the result is rounded once.
  bool is_unsummed;
  // Adds by ascending rank rather than by slot. Only for a compact plan.
  bool in_rank_order;
  // Halves the bytes that travel, and moves each addend by up to 1/16 of itself.
  bool as_fp8;
  // What `row_counters` must reach.
  uint32_t threshold;
  // Applies these F32 `[tokens, topk]` weights. Not for a compact plan.
  const struct ferro_ep_tensor *topk_weights;
  // With those, skips each slot whose id here has become negative since the routing.
  const struct ferro_ep_tensor *topk_idx;
  // Tensors like `sums`, which are added to them.
  const struct ferro_ep_tensor *biases[2];
  // Lets another stream still write the rows: a block is read once its counter has reached the
  // threshold. I32 `[local experts, blocks]` if the plan has a capacity, else `[1, blocks]`.
  const struct ferro_ep_tensor *row_counters;
  // The rows of such a block.
  size_t block_rows;
} ferro_ep_combine_args;

// The shape of a plan. The ranks agree on all but `max_tokens`, `row_budget` and `leaves_padding`.
typedef struct ferro_ep_plan_spec {
  // `sizeof` this structure.
  size_t size;
  // The experts of all ranks together. Each rank has a consecutive share.
  size_t experts;
  // The experts that a token names.
  size_t topk;
  // One row for each token and rank, ordered by source rank and token. By default there is one
  // for each slot, ordered by expert, source rank, token and slot.
  bool is_compact;
  // Padding rows are undefined rather than zero, which speeds up decoding.
  bool leaves_padding;
  // Pads each expert's rows to a multiple of this.
  size_t expert_alignment;
  // Starts local expert `e` at row `e * expert_capacity`.
  size_t expert_capacity;
  // The most tokens that this rank routes with the plan. By default the common limit.
  size_t max_tokens;
  // The most that any rank does, which chooses the protocol. By default the buffer's limit.
  size_t common_max_tokens;
  // The most rows that this rank receives. By default the worst case.
  size_t row_budget;
} ferro_ep_plan_spec;

// What `ferro_ep_get_plan_info` fills in.
typedef struct ferro_ep_plan_info {
  // `sizeof` this structure.
  size_t size;
  // The memory that the plan takes.
  size_t bytes;
  // The most rows that this rank can receive with it.
  size_t row_budget;
  // The first of this rank's experts.
  size_t first_expert;
  // How many it has.
  size_t local_experts;
} ferro_ep_plan_info;

// One of a routed plan's tensors. They are read-only, and ready in stream order.
typedef uint32_t ferro_ep_table;

// In host memory, with calls that return when they are done.
#define FERRO_EP_BACKEND_HOST 1

// On a GPU, with calls that only enqueue kernels, and that CUDA graphs can capture.
#define FERRO_EP_BACKEND_CUDA 2

// For large batches.
#define FERRO_EP_MODE_THROUGHPUT 1

// For decoding.
#define FERRO_EP_MODE_LATENCY 2

// Nothing.
#define FERRO_EP_ON_FAILURE_QUIET 1

// It also ends the process if it stays uncollected while graph replays go on.
#define FERRO_EP_ON_FAILURE_EXIT 2

// e4m3, with an F32 scale for each 128 channels.
#define FERRO_EP_FORMAT_FP8 1

// The same, with scales that are powers of two.
#define FERRO_EP_FORMAT_FP8_POWER_OF_TWO 2

// The same, with the exponents of four such scales in an I32.
#define FERRO_EP_FORMAT_FP8_UE8M0 3

// e4m3, with an e8m0 scale for each 32 channels.
#define FERRO_EP_FORMAT_MXFP8 4

// Two e2m1 values to a byte, with an e4m3 scale for each 16 channels.
#define FERRO_EP_FORMAT_NVFP4 5

// Column-major within each expert: `[local experts * scales of a row, expert_capacity]`.
#define FERRO_EP_SCALES_BY_EXPERT 1

// In the tiles of 128 rows and 4 columns that cuBLAS takes. The rows, or each expert's if the plan
// has a capacity, are rounded up to whole tiles.
#define FERRO_EP_SCALES_IN_TILES 2

// I32 `[1, 1]`: the rows that were routed to this rank, padding included.
#define FERRO_EP_TABLE_ROW_COUNT 1

// I32 `[1, 1]`: 0, or the rows that a budget lacks.
#define FERRO_EP_TABLE_OVERFLOW 2

// I32 `[local experts, 1]`: the slots that name each expert.
#define FERRO_EP_TABLE_EXPERT_COUNTS 3

// I32 `[local experts, 1]`: the row at which each expert's aligned rows end.
#define FERRO_EP_TABLE_EXPERT_OFFSETS 4

// I32 `[row budget, topk]`, of a compact plan: each slot's local expert, or -1.
#define FERRO_EP_TABLE_TOPK_IDX 5

// F32 `[row budget, 1]`, or `[row budget, topk]` if the plan is compact: the received weights.
#define FERRO_EP_TABLE_WEIGHTS 6

// The call has succeeded.
#define FERRO_EP_OK 0

// An argument was refused, and nothing has changed.
#define FERRO_EP_ERROR_INVALID 1

// The ranks have different settings, or have made different calls.
#define FERRO_EP_ERROR_MISMATCH 2

// An expert id is out of range. The call has completed without that slot.
#define FERRO_EP_ERROR_EXPERT_ID 3

// More rows were routed to a rank than its plan or its output holds.
#define FERRO_EP_ERROR_ROW_BUDGET 4

// A rank has missed the deadline: see `ferro_ep_last_missing_ranks`.
#define FERRO_EP_ERROR_TIMEOUT 5

// The other ranks have masked this one.
#define FERRO_EP_ERROR_MASKED 6

// The group's all-gather has failed, or another rank has in a collective call.
#define FERRO_EP_ERROR_GROUP 7

// The driver, the network or the system has failed, or memory has run out.
#define FERRO_EP_ERROR_RESOURCE 8

// The library has a bug. The buffer can then only be closed.
#define FERRO_EP_ERROR_INTERNAL 9

// bfloat16.
#define FERRO_EP_BF16 1

// IEEE half precision.
#define FERRO_EP_F16 2

// `float`.
#define FERRO_EP_F32 3

// Any byte, such as an FP8 value or two of FP4.
#define FERRO_EP_U8 4

// `int32_t`.
#define FERRO_EP_I32 5

// `int64_t`.
#define FERRO_EP_I64 6

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

// Creates a buffer, and loads every kernel. The first rank writes to stderr each way in which
// set-up has fallen back to a slower path.
ferro_ep_status ferro_ep_create(const struct ferro_ep_group *group,
                                const struct ferro_ep_config *config,
                                struct ferro_ep_buffer **buffer);

// Frees a buffer with its plans and allocations, even if that reports an error.
//
// The group may lack ranks that are lost. With a null group the call is local, and may leave memory
// that peers have mapped in use until they exit.
ferro_ep_status ferro_ep_close(struct ferro_ep_buffer *buffer, const struct ferro_ep_group *group);

// Describes a buffer.
ferro_ep_status ferro_ep_get_info(struct ferro_ep_buffer *buffer, struct ferro_ep_info *info);

// Enqueues later calls on a `cudaStream_t`, after all earlier calls. Until then the buffer has a
// stream of its own. Set it before a graph capture begins.
//
// The stream belongs to the GPU's primary context, and lives until another is set or the buffer is
// closed.
ferro_ep_status ferro_ep_set_stream(struct ferro_ep_buffer *buffer, void *stream);

// Changes the SM budget of later calls, to at least 1 and at most what is free.
ferro_ep_status ferro_ep_set_sms(struct ferro_ep_buffer *buffer, size_t sms);

// Waits for this rank's calls, and returns the first failure among them.
ferro_ep_status ferro_ep_synchronize(struct ferro_ep_buffer *buffer);

// Returns the first failure among the calls and replays that have run so far, and waits for none.
ferro_ep_status ferro_ep_poll(struct ferro_ep_buffer *buffer);

// Waits for this rank's calls, and reads its counters. It works after a timeout too.
ferro_ep_status ferro_ep_get_counters(struct ferro_ep_buffer *buffer,
                                      struct ferro_ep_counters *counters);

// Describes a quantized row of `hidden` channels.
ferro_ep_status ferro_ep_get_format_info(ferro_ep_format format,
                                         size_t hidden,
                                         struct ferro_ep_format_info *info);

// Routes a plan, and moves no rows. With `ferro_ep_get_counts`, that lets the caller allocate
// exactly. The tensors are as for a dispatch.
ferro_ep_status ferro_ep_route(struct ferro_ep_buffer *buffer,
                               struct ferro_ep_plan *plan,
                               const struct ferro_ep_tensor *topk_idx,
                               const struct ferro_ep_tensor *topk_weights);

// Routes a plan, and sends each token to its experts' ranks.
//
// Unless `pending` is null, this is only the send phase, and `ferro_ep_finish` completes the call.
// In the low-latency protocol no SM is held in between. At most two calls may be pending: finish call
// n before you start call n + 2, and finish all before a call of the throughput protocol.
ferro_ep_status ferro_ep_dispatch(struct ferro_ep_buffer *buffer,
                                  struct ferro_ep_plan *plan,
                                  const struct ferro_ep_dispatch_args *args,
                                  struct ferro_ep_pending **pending);

// Sums each token's rows on its source rank. Unweighted, that is also the backward pass of a
// dispatch. `pending` is as for `ferro_ep_dispatch`.
ferro_ep_status ferro_ep_combine(struct ferro_ep_buffer *buffer,
                                 struct ferro_ep_plan *plan,
                                 const struct ferro_ep_combine_args *args,
                                 struct ferro_ep_pending **pending);

// The receive phase of a split call. It ends the handle.
ferro_ep_status ferro_ep_finish(struct ferro_ep_buffer *buffer, struct ferro_ep_pending *pending);

// The backward pass of a combine of `rows` with the plan's weights. `grad_rows` is like `rows`, and
// `grad_weights` is F32 `[tokens, topk]`.
ferro_ep_status ferro_ep_combine_backward(struct ferro_ep_buffer *buffer,
                                          struct ferro_ep_plan *plan,
                                          const struct ferro_ep_tensor *grad_sums,
                                          const struct ferro_ep_tensor *rows,
                                          const struct ferro_ep_tensor *grad_rows,
                                          const struct ferro_ep_tensor *grad_weights);

// The backward pass of a dispatch's weights. It brings `values`, shaped like the plan's table of
// weights, back to their slots in F32 `[tokens, topk]`.
ferro_ep_status ferro_ep_combine_weights(struct ferro_ep_buffer *buffer,
                                         struct ferro_ep_plan *plan,
                                         const struct ferro_ep_tensor *values,
                                         const struct ferro_ep_tensor *slots);

// Carries on without `rank`: slots that name its experts are skipped. All other ranks must do so
// between the same two calls. If `is_dead`, its process has ended, and its memory is not touched.
ferro_ep_status ferro_ep_mask(struct ferro_ep_buffer *buffer, size_t rank, bool is_dead);

// Sets I32 `[ranks, 1]` to 1 for each masked rank and to 0 for the others, as `ferro_ep_copy` would.
ferro_ep_status ferro_ep_copy_masks(struct ferro_ep_buffer *buffer,
                                    const struct ferro_ep_tensor *masks);

// Starts afresh with the ranks of `group`, even after a timeout or a mismatch. They keep their
// numbers, and all others are masked. New processes take part with `ferro_ep_join`.
//
// Allocations and graphs stay valid. Plans must be routed again, and pending calls end.
ferro_ep_status ferro_ep_regroup(struct ferro_ep_buffer *buffer,
                                 const struct ferro_ep_group *group);

// Makes this process `rank` of a buffer of `ranks` ranks. The group's other ranks call
// `ferro_ep_regroup` or `ferro_ep_resume`. If all join, they create a buffer whose other ranks are
// absent.
ferro_ep_status ferro_ep_join(const struct ferro_ep_group *group,
                              const struct ferro_ep_config *config,
                              size_t rank,
                              size_t ranks,
                              struct ferro_ep_buffer **buffer);

// Gives back the memory of the heap and of the staging, and keeps their addresses. It is refused
// while any rank has a shared allocation, or a pending call of the low-latency protocol.
//
// Until the buffer resumes, calls are refused. A graph's replay cannot be, and faults the GPU.
ferro_ep_status ferro_ep_suspend(struct ferro_ep_buffer *buffer,
                                 const struct ferro_ep_group *group);

// Maps new memory at those addresses, and regroups. Earlier graphs then replay rightly.
ferro_ep_status ferro_ep_resume(struct ferro_ep_buffer *buffer, const struct ferro_ep_group *group);

// Allocates memory of the buffer's backend. If it `is_shared`, it comes from the heap, where peers
// read and write rows in place. That is faster, and changes no result.
ferro_ep_status ferro_ep_alloc(struct ferro_ep_buffer *buffer,
                               size_t bytes,
                               bool is_shared,
                               void **data);

// Frees an allocation. Calls on it may be in flight, but none may be pending.
ferro_ep_status ferro_ep_free(struct ferro_ep_buffer *buffer, void *data);

// Copies a contiguous tensor in stream order. If either side is on the host, it waits as
// `ferro_ep_synchronize` does.
ferro_ep_status ferro_ep_copy(struct ferro_ep_buffer *buffer,
                              const struct ferro_ep_tensor *from,
                              const struct ferro_ep_tensor *to);

// Adds memory for shared allocations. Existing ones stay where they are.
ferro_ep_status ferro_ep_grow_heap(struct ferro_ep_buffer *buffer,
                                   const struct ferro_ep_group *group,
                                   size_t extra_bytes);

// Gives back the added memory that no rank uses.
ferro_ep_status ferro_ep_shrink_heap(struct ferro_ep_buffer *buffer,
                                     const struct ferro_ep_group *group);

// Lets peers read and write rows in place in the caller's own memory. Each rank gives a range, which
// may be empty, and keeps it allocated until it is unregistered or the buffer is closed.
ferro_ep_status ferro_ep_register(struct ferro_ep_buffer *buffer,
                                  const struct ferro_ep_group *group,
                                  void *data,
                                  size_t bytes,
                                  struct ferro_ep_region **region);

// Makes registered memory ordinary again. A null `region` stands for all, including those that were
// registered before this rank joined. Graphs that use the memory must not be replayed.
//
// The handle ends even if the call fails. A null `region` then still reaches the memory.
ferro_ep_status ferro_ep_unregister(struct ferro_ep_buffer *buffer,
                                    const struct ferro_ep_group *group,
                                    struct ferro_ep_region *region);

// Describes this rank's plans of a shape.
ferro_ep_status ferro_ep_get_plan_info(struct ferro_ep_buffer *buffer,
                                       const struct ferro_ep_plan_spec *spec,
                                       struct ferro_ep_plan_info *info);

// Creates a plan, which can be routed any number of times.
//
// With a null `memory` it allocates. Otherwise the plan lies there, in as many bytes as its info
// says, and the call is safe during a graph capture.
ferro_ep_status ferro_ep_create_plan(struct ferro_ep_buffer *buffer,
                                     const struct ferro_ep_plan_spec *spec,
                                     void *memory,
                                     struct ferro_ep_plan **plan);

// Frees a plan. Calls on it may be in flight, but a graph does not keep it alive.
ferro_ep_status ferro_ep_destroy_plan(struct ferro_ep_buffer *buffer, struct ferro_ep_plan *plan);

// Describes one of a plan's tables.
ferro_ep_status ferro_ep_get_table(struct ferro_ep_buffer *buffer,
                                   struct ferro_ep_plan *plan,
                                   ferro_ep_table table,
                                   struct ferro_ep_tensor *tensor);

// Waits as `ferro_ep_synchronize` does, and reads the rows that a routed plan's output needs. It
// also writes the slots of the first `experts` local experts, unless `per_expert` is null.
ferro_ep_status ferro_ep_get_counts(struct ferro_ep_buffer *buffer,
                                    struct ferro_ep_plan *plan,
                                    size_t *rows,
                                    size_t *per_expert,
                                    size_t experts);

// Allocates the working memory for a model of so many logical `experts`. All layers can share it.
ferro_ep_status ferro_ep_create_balancer(struct ferro_ep_buffer *buffer,
                                         size_t experts,
                                         struct ferro_ep_balancer **balancer);

// Frees it.
ferro_ep_status ferro_ep_destroy_balancer(struct ferro_ep_buffer *buffer,
                                          struct ferro_ep_balancer *balancer);

// Chooses replicas that level this batch's load within each NVLink domain, and gives each slot of
// `topk_idx` a physical expert in I32 `physical_idx`. A rank's physical experts are its own and then
// its spares. `mapping`, I32 `[ranks of this domain, spares]`, gets each spare's expert, or -1.
//
// If `is_exact`, no rank gets more than the mean, and each needs as many spares as it has experts.
// Otherwise a replica must take `min_rows` off a rank: by default, 1/64 of the mean.
ferro_ep_status ferro_ep_plan_replicas(struct ferro_ep_buffer *buffer,
                                       struct ferro_ep_balancer *balancer,
                                       bool is_exact,
                                       size_t min_rows,
                                       const struct ferro_ep_tensor *topk_idx,
                                       const struct ferro_ep_tensor *physical_idx,
                                       const struct ferro_ep_tensor *mapping);

// The same for the caller's `placement`: I32 `[ranks, physical experts of a rank]`, with the logical
// expert of each, or -1. An expert's slots are split evenly among its copies.
ferro_ep_status ferro_ep_place(struct ferro_ep_buffer *buffer,
                               struct ferro_ep_balancer *balancer,
                               const struct ferro_ep_tensor *placement,
                               const struct ferro_ep_tensor *topk_idx,
                               const struct ferro_ep_tensor *physical_idx);

// Fills this rank's `spares`, `[spares, elements]`, from the owners' `weights`, `[own experts,
// elements]`. Call it once for each tensor of an expert.
ferro_ep_status ferro_ep_copy_weights(struct ferro_ep_buffer *buffer,
                                      const struct ferro_ep_tensor *weights,
                                      const struct ferro_ep_tensor *spares,
                                      const struct ferro_ep_tensor *mapping);

// Its backward pass: adds the gradients in all ranks' `spares` to the owners' `gradients`, in F32
// and in a fixed order.
ferro_ep_status ferro_ep_sum_gradients(struct ferro_ep_buffer *buffer,
                                       const struct ferro_ep_tensor *gradients,
                                       const struct ferro_ep_tensor *spares,
                                       const struct ferro_ep_tensor *mapping);

// The cause and the remedy of this thread's last failure. It is valid until the next one.
const char *ferro_ep_last_error(void);

// Returns how many ranks this thread's last failure has named as missing, and writes the first
// `capacity` of them.
size_t ferro_ep_last_missing_ranks(size_t *ranks, size_t capacity);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

// A contiguous tensor.
static inline ferro_ep_tensor ferro_ep_matrix(const void* data, ferro_ep_dtype dtype, size_t rows,
                                              size_t columns) {
  ferro_ep_tensor tensor;
  memset(&tensor, 0, sizeof tensor);
  tensor.size = sizeof tensor;
  tensor.data = (void*)(uintptr_t)data;
  tensor.dtype = dtype;
  tensor.rows = rows;
  tensor.columns = columns;
  return tensor;
}

#ifdef MPI_VERSION
// The tag of set-up's messages. Post no receive that matches it during a collective call.
#define FERRO_EP_MPI_TAG 32069

// It sends from rank to rank, since a collective could neither be given up nor name who is missing.
static inline int32_t ferro_ep_mpi_all_gather(void* context, const void* own, void* all,
                                              size_t bytes, double timeout_seconds, bool* missing) {
  const MPI_Comm comm = MPI_Comm_f2c((MPI_Fint)(intptr_t)context);
  const double deadline = MPI_Wtime() + timeout_seconds;
  int ranks = 0, is_done = 0, failed = MPI_Comm_size(comm, &ranks);
  // The receives, the sends, and then the bytes that those send.
  MPI_Request* requests = (MPI_Request*)malloc(2 * (size_t)ranks * sizeof *requests + bytes);
  if (!requests) return -1;
  const void* sent = memcpy(requests + 2 * ranks, own, bytes);
  for (int rank = 0; rank < ranks; ++rank) {
    requests[rank] = requests[ranks + rank] = MPI_REQUEST_NULL;
    failed |= MPI_Irecv((char*)all + (size_t)rank * bytes, (int)bytes, MPI_BYTE, rank,
                        FERRO_EP_MPI_TAG, comm, &requests[rank]);
    failed |= MPI_Isend(sent, (int)bytes, MPI_BYTE, rank, FERRO_EP_MPI_TAG, comm,
                        &requests[ranks + rank]);
  }
  while (!failed && !is_done && MPI_Wtime() < deadline) {
    failed = MPI_Testall(2 * ranks, requests, &is_done, MPI_STATUSES_IGNORE);
  }
  if (is_done) {
    free(requests);
    return failed;
  }
  // A send cannot be taken back, so the memory that it reads is never freed.
  for (int rank = 0; rank < ranks; ++rank) {
    MPI_Test(&requests[rank], &is_done, MPI_STATUS_IGNORE);
    missing[rank] = !is_done;
    if (!is_done) {
      MPI_Cancel(&requests[rank]);
      MPI_Wait(&requests[rank], MPI_STATUS_IGNORE);
    }
    if (requests[ranks + rank] != MPI_REQUEST_NULL) MPI_Request_free(&requests[ranks + rank]);
  }
  return -1;
}

// The ranks of a communicator.
static inline ferro_ep_group ferro_ep_mpi_group(MPI_Comm comm) {
  int rank = 0, ranks = 0;
  MPI_Comm_rank(comm, &rank);
  MPI_Comm_size(comm, &ranks);
  ferro_ep_group group;
  memset(&group, 0, sizeof group);
  group.size = sizeof group;
  group.rank = (size_t)rank;
  group.ranks = (size_t)ranks;
  group.all_gather = ferro_ep_mpi_all_gather;
  group.context = (void*)(intptr_t)MPI_Comm_c2f(comm);
  return group;
}
#endif
