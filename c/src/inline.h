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
