// Shares numbered tasks among the threads of XLA's pool.
//
// The caller may itself be the pool's only free thread. So it takes tasks too, and waits only for
// those that have begun. Another thread may start after the call has returned, so whichever
// thread leaves last frees the queue.
#include <fenv.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdlib.h>

enum {
  COST_OF_ROW = 64,       // Finding a listed row costs as much as updating so many elements.
  COST_OF_CHUNK = 65536,  // Less work than this is done before another thread has woken.
  MOST_CHUNKS = 128,
};

INLINE int64_t chunks_for(int64_t cost) {
  return least(divide_up(cost, COST_OF_CHUNK), MOST_CHUNKS);
}

typedef void Work(void *context, int64_t task);

// The ordered tasks have the lowest numbers, and begin in that order and before any other. So a
// task may wait for an ordered one with a lower number.
typedef struct {
  int64_t ordered, others;
} Tasks;

// The other tasks are cut into a range for each thread. A thread starts with the range that the
// number of its core picks, and then helps with the rest. So a core tends to update the same part
// of a table in each step, and finds that part's common rows in its own cache.
typedef struct {
  _Atomic int64_t next;
  int64_t end;
} TaskRange;

typedef struct {
  Work *work;
  void *context;
  fenv_t floating_point;  // Every thread uses the caller's modes, so that all give the same bits.
  _Atomic int64_t done, users;
  int64_t range_count;
  TaskRange ordered, ranges[];
} Queue;

#ifdef __linux__
int sched_getcpu(void);
static unsigned own_core(void) { return sched_getcpu(); }
#else
static unsigned own_core(void) { return 0; }
#endif

static void take_from(Queue *queue, TaskRange *range) {
  for (int64_t task; (task = range->next++) < range->end; queue->done++)
    queue->work(queue->context, task);
}

static void take_tasks(Queue *queue) {
  take_from(queue, &queue->ordered);
  const int64_t first = own_core();
  for (int64_t i = first; i < first + queue->range_count; i++)
    take_from(queue, &queue->ranges[i % queue->range_count]);
}

static void leave(Queue *queue) {
  if (--queue->users == 0) free(queue);
}

static void help(void *argument) {
  Queue *queue = argument;
  fenv_t own;
  fegetenv(&own);
  fesetenv(&queue->floating_point);
  take_tasks(queue);
  fesetenv(&own);
  leave(queue);
}

static bool succeeded(const XLA_FFI_CallFrame *frame, XLA_FFI_Error *error) {
  if (!error) return true;
  frame->api->XLA_FFI_Error_Destroy(&(XLA_FFI_Error_Destroy_Args){
      .struct_size = XLA_FFI_Error_Destroy_Args_STRUCT_SIZE, .error = error});
  return false;
}

static int64_t pool_size(const XLA_FFI_CallFrame *frame) {
  int64_t size;
  XLA_FFI_ThreadPool_NumThreads_Args query = {
      .struct_size = XLA_FFI_ThreadPool_NumThreads_Args_STRUCT_SIZE,
      .ctx = frame->ctx,
      .num_threads = &size};
  return succeeded(frame, frame->api->XLA_FFI_ThreadPool_NumThreads(&query)) ? size : 1;
}

// Runs every task, on at most `threads` threads. It cannot fail: at worst the caller does it all.
static void share(const XLA_FFI_CallFrame *frame, int64_t threads, Tasks tasks, Work *work,
                  void *context) {
  const int64_t count = tasks.ordered + tasks.others;
  threads = least(least(threads, count), pool_size(frame));
  Queue *queue = threads > 1 ? malloc(sizeof *queue + threads * sizeof(TaskRange)) : NULL;
  if (!queue) {
    for (int64_t task = 0; task < count; task++) work(context, task);
    return;
  }
  *queue = (Queue){.work = work, .context = context, .users = threads, .range_count = threads};
  queue->ordered.end = tasks.ordered;
  for (int64_t i = 0; i < threads; i++) {
    queue->ranges[i] = (TaskRange){tasks.ordered + i * tasks.others / threads,
                                   tasks.ordered + (i + 1) * tasks.others / threads};
  }
  fegetenv(&queue->floating_point);
  for (int64_t helper = 1; helper < threads; helper++) {
    XLA_FFI_ThreadPool_Schedule_Args request = {
        .struct_size = XLA_FFI_ThreadPool_Schedule_Args_STRUCT_SIZE,
        .ctx = frame->ctx,
        .task = help,
        .data = queue};
    if (!succeeded(frame, frame->api->XLA_FFI_ThreadPool_Schedule(&request))) queue->users--;
  }
  take_tasks(queue);
  while (queue->done < count) sched_yield();
  leave(queue);
}
