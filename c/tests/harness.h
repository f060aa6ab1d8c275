// Ranks that are threads, and tensors wherever their buffers run.
#pragma once
#include <ferro_ep.h>
#include <pthread.h>
#include <stdio.h>

enum { RANKS = 2 };

#define REQUIRE(condition)                                                                  \
  do {                                                                                      \
    if (condition) break;                                                                   \
    fprintf(stderr, "%s:%d: %s does not hold; the last error is: %s\n", __FILE__, __LINE__, \
            #condition, ferro_ep_last_error());                                             \
    _Exit(1);                                                                               \
  } while (0)
#define OK(call) REQUIRE((call) == FERRO_EP_OK)
#define FAILS(call, status, phrase) \
  REQUIRE((call) == FERRO_EP_ERROR_##status && strstr(ferro_ep_last_error(), phrase))

static pthread_barrier_t barrier;

static void meet(void) { pthread_barrier_wait(&barrier); }

static int32_t all_gather(void* rank, const void* own, void* all, size_t bytes, double timeout,
                          bool* missing) {
  static const void* offers[RANKS];
  (void)timeout, (void)missing;
  offers[(size_t)rank] = own;
  meet();
  for (size_t i = 0; i < RANKS; ++i) memcpy((char*)all + i * bytes, offers[i], bytes);
  meet();
  return 0;
}

static void on_ranks(void* (*rank)(void* group)) {
  ferro_ep_group groups[RANKS];
  pthread_t threads[RANKS];
  pthread_barrier_init(&barrier, NULL, RANKS);
  for (size_t i = 0; i < RANKS; ++i) {
    groups[i] = (ferro_ep_group){sizeof groups[i], i, RANKS, all_gather, (void*)i, 0};
    pthread_create(&threads[i], NULL, rank, &groups[i]);
  }
  for (size_t i = 0; i < RANKS; ++i) pthread_join(threads[i], NULL);
  pthread_barrier_destroy(&barrier);
}

static size_t bytes_of(ferro_ep_tensor tensor) {
  const size_t size = tensor.dtype == FERRO_EP_U8 ? 1 : tensor.dtype == FERRO_EP_F16 ? 2 : 4;
  return tensor.rows * tensor.columns * size;
}

// Allocating on a GPU may wait for the other rank's kernels, so the ranks meet first and
// afterwards.
static ferro_ep_tensor tensor_of(ferro_ep_buffer* buffer, ferro_ep_dtype dtype, size_t rows,
                                 size_t columns, const void* values) {
  ferro_ep_tensor host = ferro_ep_matrix(values, dtype, rows, columns), tensor = host;
  host.on_host = true;
  meet();
  OK(ferro_ep_alloc(buffer, bytes_of(tensor), false, &tensor.data));
  if (values) OK(ferro_ep_copy(buffer, &host, &tensor));
  meet();
  return tensor;
}

// The first elements of a tensor, until this thread's next call.
static const void* read_tensor(ferro_ep_buffer* buffer, ferro_ep_tensor tensor) {
  static _Thread_local _Alignas(16) char values[1 << 16];
  ferro_ep_tensor host = ferro_ep_matrix(values, tensor.dtype, tensor.rows, tensor.columns);
  host.on_host = true;
  REQUIRE(bytes_of(tensor) <= sizeof values);
  OK(ferro_ep_copy(buffer, &tensor, &host));
  return values;
}

static float float_at(ferro_ep_buffer* buffer, ferro_ep_tensor tensor, size_t row, size_t column) {
  return ((const float*)read_tensor(buffer, tensor))[row * tensor.columns + column];
}

static int32_t int_at(ferro_ep_buffer* buffer, ferro_ep_tensor tensor, size_t row, size_t column) {
  return ((const int32_t*)read_tensor(buffer, tensor))[row * tensor.columns + column];
}
