// The helper for MPI gives up at the deadline, and names the rank that has not come.
#include <mpi.h>
#include <stdio.h>

// After mpi.h, it has that helper.
#include <ferro_ep.h>

int main(int argc, char** argv) {
  MPI_Init(&argc, &argv);
  ferro_ep_group group = ferro_ep_mpi_group(MPI_COMM_WORLD);
  group.timeout_seconds = 1;
  const ferro_ep_config config = {
      .size = sizeof config, .max_tokens = 1, .max_hidden = 8, .max_topk = 1};
  ferro_ep_buffer* buffer;
  size_t missing = 0;
  MPI_Barrier(MPI_COMM_WORLD);
  const bool is_right =
      group.rank == 1 || (ferro_ep_create(&group, &config, &buffer) == FERRO_EP_ERROR_TIMEOUT &&
                          ferro_ep_last_missing_ranks(&missing, 1) == 1 && missing == 1);
  puts(ferro_ep_last_error());
  MPI_Finalize();
  return !is_right;
}
