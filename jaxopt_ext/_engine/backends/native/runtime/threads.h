// Shares chunks of work among the threads of XLA's pool.
//
// The caller may itself be the pool's only free thread. So it takes chunks too, and waits only for
// those that have begun. A helper may start after the call has returned, so the last user frees.
#include <fenv.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "xla/ffi/api/c_api.h"

typedef void Work(void *context, int64_t chunk);

typedef struct {
  Work *work;
  void *context;
  int64_t chunks;
  fenv_t floating_point;  // The caller's, so that the bits do not depend on who takes a chunk.
  _Atomic int64_t taken, done, users;
} Queue;

static void take_chunks(Queue *queue) {
  for (int64_t chunk; (chunk = queue->taken++) < queue->chunks; queue->done++)
    queue->work(queue->context, chunk);
}

static void leave(Queue *queue) {
  if (--queue->users == 0) free(queue);
}

static void help(void *argument) {
  Queue *queue = argument;
  fenv_t own;
  fegetenv(&own);
  fesetenv(&queue->floating_point);
  take_chunks(queue);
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

// Runs every chunk, on at most `threads` threads. It cannot fail: at worst the caller does it all.
static void share(const XLA_FFI_CallFrame *frame, int64_t threads, int64_t chunks, Work *work,
                  void *context) {
  threads = least(least(threads, chunks), pool_size(frame));
  Queue *queue = threads > 1 ? malloc(sizeof *queue) : NULL;
  if (!queue) {
    for (int64_t chunk = 0; chunk < chunks; chunk++) work(context, chunk);
    return;
  }
  *queue = (Queue){.work = work, .context = context, .chunks = chunks, .users = threads};
  fegetenv(&queue->floating_point);
  for (int64_t helper = 1; helper < threads; helper++) {
    XLA_FFI_ThreadPool_Schedule_Args task = {
        .struct_size = XLA_FFI_ThreadPool_Schedule_Args_STRUCT_SIZE,
        .ctx = frame->ctx,
        .task = help,
        .data = queue};
    if (!succeeded(frame, frame->api->XLA_FFI_ThreadPool_Schedule(&task))) queue->users--;
  }
  take_chunks(queue);
  while (queue->done < chunks) sched_yield();
  leave(queue);
}
