// Captures a decode step in a CUDA graph, and polls for failures between replays. At the end the
// last rank stops replaying, which the others must find out.
//
//   cuda="-I$CUDA_HOME/include -L$CUDA_HOME/lib64 -lcudart_static"
//   mpicxx -std=c++17 decode_graph.cpp $(pkg-config --cflags --libs ferro_ep) $cuda -o decode_graph
//   mpirun -n 2 ./decode_graph
#include <cuda_runtime.h>
#include <mpi.h>

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <vector>

// After mpi.h, it has a helper for communicators.
#include <ferro_ep.h>

namespace {

constexpr size_t kTokens = 8, kHidden = 1024, kTopk = 4, kLocalExperts = 8, kSteps = 100;

void require(bool condition, const char* otherwise) {
  if (condition) return;
  std::fprintf(stderr, "%s\n", otherwise);
  MPI_Abort(MPI_COMM_WORLD, 1);
}

void check(ferro_ep_status status) { require(status == FERRO_EP_OK, ferro_ep_last_error()); }
void check(cudaError_t error) { require(error == cudaSuccess, cudaGetErrorString(error)); }

template <class Structure>
Structure sized() {
  Structure structure{};
  structure.size = sizeof structure;
  return structure;
}

// Of four-byte elements, in the engine's own memory.
ferro_ep_tensor new_tensor(ferro_ep_dtype dtype, size_t rows, size_t columns) {
  void* data = nullptr;
  check(cudaMalloc(&data, rows * columns * 4));
  return ferro_ep_matrix(data, dtype, rows, columns);
}

}  // namespace

int main(int argc, char** argv) {
  MPI_Init(&argc, &argv);
  const ferro_ep_group group = ferro_ep_mpi_group(MPI_COMM_WORLD);
  auto config = sized<ferro_ep_config>();
  config.max_tokens = kTokens, config.max_hidden = kHidden, config.max_topk = kTopk;
  config.backend = FERRO_EP_BACKEND_CUDA, config.timeout_seconds = 3;
  ferro_ep_buffer* buffer;
  check(ferro_ep_create(&group, &config, &buffer));

  auto info = sized<ferro_ep_info>();
  cudaStream_t stream;
  check(ferro_ep_get_info(buffer, &info));
  check(cudaSetDevice(int(info.device)));
  check(cudaStreamCreate(&stream));
  check(ferro_ep_set_stream(buffer, stream));

  auto spec = sized<ferro_ep_plan_spec>();
  spec.experts = group.ranks * kLocalExperts, spec.topk = kTopk;
  auto shape = sized<ferro_ep_plan_info>();
  ferro_ep_plan* plan;
  check(ferro_ep_get_plan_info(buffer, &spec, &shape));
  check(ferro_ep_create_plan(buffer, &spec, nullptr, &plan));
  const ferro_ep_tensor tokens = new_tensor(FERRO_EP_F32, kTokens, kHidden),
                        topk_idx = new_tensor(FERRO_EP_I32, kTokens, kTopk),
                        rows = new_tensor(FERRO_EP_F32, shape.row_budget, kHidden),
                        sums = new_tensor(FERRO_EP_F32, kTokens, kHidden);

  auto dispatch = sized<ferro_ep_dispatch_args>();
  dispatch.topk_idx = &topk_idx, dispatch.tokens = &tokens, dispatch.rows = &rows;
  auto combine = sized<ferro_ep_combine_args>();
  combine.rows = &rows, combine.sums = &sums;
  cudaGraph_t graph;
  cudaGraphExec_t step;
  check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
  check(ferro_ep_dispatch(buffer, plan, &dispatch, nullptr));
  // The experts' kernels go here. These experts return their rows.
  check(ferro_ep_combine(buffer, plan, &combine, nullptr));
  check(cudaStreamEndCapture(stream, &graph));
  check(cudaGraphInstantiate(&step, graph));
  MPI_Barrier(MPI_COMM_WORLD);

  std::vector<float> x(kTokens * kHidden), y(x.size());
  std::vector<int32_t> ids(kTokens * kTopk);
  const auto decode = [&](size_t number) {
    for (size_t i = 0; i < x.size(); ++i) x[i] = float(number + i + group.rank);
    for (size_t i = 0; i < ids.size(); ++i) ids[i] = int32_t((number + 5 * i) % spec.experts);
    check(cudaMemcpyAsync(tokens.data, x.data(), 4 * x.size(), cudaMemcpyDefault, stream));
    check(cudaMemcpyAsync(topk_idx.data, ids.data(), 4 * ids.size(), cudaMemcpyDefault, stream));
    check(cudaGraphLaunch(step, stream));
    check(cudaMemcpyAsync(y.data(), sums.data, 4 * y.size(), cudaMemcpyDefault, stream));
    check(cudaStreamSynchronize(stream));
    return ferro_ep_poll(buffer);
  };
  for (size_t number = 0; number < kSteps; ++number) {
    check(decode(number));
    const auto is_right = [](float in, float out) { return out == in * kTopk; };
    require(std::equal(x.begin(), x.end(), y.begin(), is_right), "a sum is wrong");
  }

  if (group.rank + 1 < group.ranks) {
    size_t missing = 0;
    require(decode(kSteps) == FERRO_EP_ERROR_TIMEOUT && std::isnan(y[0]),
            "the loss went unnoticed");
    require(ferro_ep_last_missing_ranks(&missing, 1) == 1, "no single rank is named");
    std::printf("rank %zu: %zu right steps, and then rank %zu was missing\n", group.rank, kSteps,
                missing);
  }
  check(ferro_ep_close(buffer, &group));
  MPI_Finalize();
}
