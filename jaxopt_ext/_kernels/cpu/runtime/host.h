// Runs a kernel on tables that XLA does not hold, and knows only by their addresses.
//
// It follows a kernel whose `handler` has been renamed to `kernel`. It gives that kernel a call
// frame in which those tables are ordinary buffers. _host/calls.py lays out the operands.
#include <sys/mman.h>
#include <unistd.h>

typedef struct {
  u32 address[2], is_in_file;
} Table;

// The call's attribute is this header, then a number for each of the kernel's operands and results,
// and then the kernel's own attribute. For an operand, the number is the bytes of a row if it is a
// table, and else 0. For a result, it is the index of the table that it overwrites, or else -1.
typedef struct {
  int64_t operands, results, ids;
} Plan;

enum { MOST_PROBES = 16, FEWEST_IDS_PER_PROBE = 32 };

static char *start_of(const Table *table) {
  return (char *)(uintptr_t)((uint64_t)table->address[1] << 32 | table->address[0]);
}

// A fault reads one page and waits for it. So if a sample of the rows shows that some are not in
// memory, they are all asked for at once. Asking costs too much to do it in every step.
static void ask_for_rows(char *table, int64_t row_bytes, const i32 *ids, int64_t count) {
  const int64_t page = sysconf(_SC_PAGESIZE);
  const int64_t stride = count / MOST_PROBES + FEWEST_IDS_PER_PROBE;
  bool are_in_memory = true;
  for (int64_t i = 0; i < count && are_in_memory; i += stride) {
    unsigned char state = 1;
    if (ids[i] >= 0) mincore(table + ids[i] * row_bytes / page * page, 1, (void *)&state);
    are_in_memory = state & 1;
  }
  for (int64_t i = 0, next; i < count && !are_in_memory; i = next) {
    for (next = i + 1; next < count && next - i < 512 && ids[next] - 1 == ids[next - 1];) next++;
    const int64_t first = (ids[i] < 0 ? 0 : ids[i]) * row_bytes / page * page;
    const int64_t end = (ids[next - 1] + (int64_t)1) * row_bytes;
    if (end > first) madvise(table + first, end - first, MADV_WILLNEED);
  }
}

// `operands` has the kernel's, and then the ids of the rows that it will visit.
static XLA_FFI_Error *run(XLA_FFI_CallFrame frame, void **operands, void **results,
                          const int64_t *numbers, int64_t count) {
  const Plan plan = *(const Plan *)numbers;
  const int64_t *row_bytes = numbers + 3, *overwrites = row_bytes + plan.operands;
  const int64_t total = plan.operands + plan.results;
  XLA_FFI_Buffer buffers[total];
  void *pointers[total];
  for (int64_t i = 0; i < plan.operands; i++) {
    const Table *table = operands[i];
    buffers[i].data = row_bytes[i] ? start_of(table) : operands[i];
    if (row_bytes[i] && table->is_in_file)
      ask_for_rows(start_of(table), row_bytes[i], operands[plan.operands], plan.ids);
  }
  for (int64_t i = 0; i < plan.results; i++)
    buffers[plan.operands + i].data = overwrites[i] < 0 ? *results++ : buffers[overwrites[i]].data;
  for (int64_t i = 0; i < total; i++) pointers[i] = &buffers[i];

  XLA_FFI_Array own = {.size = count - 3 - total, .data = (void *)(overwrites + plan.results)};
  void *attributes[] = {&own};
  frame.args.args = pointers;
  frame.rets.rets = pointers + plan.operands;
  frame.attrs.attrs = attributes;
  return kernel(&frame);
}

XLA_FFI_Error *handler(XLA_FFI_CallFrame *frame) {
  if (gave_version(frame)) return NULL;
  void *operands[frame->args.size], *results[frame->rets.size];
  void **given = frame->args.args, **wanted = frame->rets.rets;
  for (int64_t i = 0; i < frame->args.size; i++) operands[i] = take(&given);
  for (int64_t i = 0; i < frame->rets.size; i++) results[i] = take(&wanted);
  *(u32 *)results[frame->rets.size - 1] = 0;  // The token.
  return run(*frame, operands, results, attribute(frame)->data, attribute(frame)->size);
}

// The rest stands in for XLA's thread pool and errors, when Python calls the kernel.

typedef struct {
  bool (*submit)(XLA_FFI_Task *task, void *data);
  int64_t threads;
} Helpers;

static XLA_FFI_Error *any_error(XLA_FFI_Error_Create_Args *unused) {
  static char error;
  return (XLA_FFI_Error *)&error;
}

static void forget_error(XLA_FFI_Error_Destroy_Args *unused) {}

static XLA_FFI_Error *schedule(XLA_FFI_ThreadPool_Schedule_Args *request) {
  return ((Helpers *)request->ctx)->submit(request->task, request->data) ? NULL : any_error(NULL);
}

static XLA_FFI_Error *count_threads(XLA_FFI_ThreadPool_NumThreads_Args *query) {
  *query->num_threads = ((Helpers *)query->ctx)->threads;
  return NULL;
}

bool run_without_xla(void **operands, void **results, const int64_t *numbers, int64_t count,
                     bool (*submit)(XLA_FFI_Task *, void *), int64_t threads) {
  static const XLA_FFI_Api api = {.XLA_FFI_Error_Create = any_error,
                                  .XLA_FFI_Error_Destroy = forget_error,
                                  .XLA_FFI_ThreadPool_Schedule = schedule,
                                  .XLA_FFI_ThreadPool_NumThreads = count_threads};
  Helpers helpers = {submit, threads};
  const XLA_FFI_CallFrame frame = {.api = &api, .ctx = (XLA_FFI_ExecutionContext *)&helpers};
  return !run(frame, operands, results, numbers, count);
}
