// The function that XLA calls to find a vocabulary's keys, or to insert them one by one.
// _vocabulary/slots.py explains the hash table and defines the result, and native.py beside it lays
// out the operands.
#include "arithmetic.h"
#include "ffi.h"
#include "threads.h"

enum {
  BUCKET = 16,
  EMPTY = 0,
  PADDING = -1,
  KEYS_AHEAD = 16,
  KEYS_IN_TASK = 1024,
  KEYS_FOR_THREAD = 4096,  // Fewer are found before another thread has woken.
};

typedef u32 Bucket[BUCKET];

typedef struct {
  int64_t capacity, count;

  u64 *row_keys;
  u32 *used_at;
  Bucket *buckets;
  i32 *next_row;

  const u64 *keys;
  const i32 (*bucket_numbers)[2];
  const u32 *tags;

  i32 *rows;
} Call;

INLINE u32 *bucket_of(const Call *call, int64_t key, int side) {
  return call->buckets[call->bucket_numbers[key][side]];
}

INLINE void prefetch_buckets(const Call *call, int64_t key) {
  for (int side = 0; side < 2; side++) prefetch_line(bucket_of(call, key, side), false);
}

// Returns the lowest row from `first` on that has the key's tag, or else the capacity.
INLINE u32 row_with_tag(const Call *call, int64_t key, u32 first) {
  const u32 *left = bucket_of(call, key, 0), *right = bucket_of(call, key, 1);
  const u32 tag = call->tags[key];
  u32 nearest = call->capacity - first;  // Lower rows and other tags wrap around, or are too high.
#pragma omp simd reduction(min : nearest)
  for (int i = 0; i < BUCKET; i++) {
    const u32 a = (left[i] ^ tag) - 1 - first, b = (right[i] ^ tag) - 1 - first;
    const u32 own = a < b ? a : b;
    nearest = own < nearest ? own : nearest;
  }
  return first + nearest;
}

// Goes on from a row with the key's tag to the key's own row, or to the capacity.
INLINE i32 confirmed(const Call *call, int64_t key, u32 row) {
  while (row < call->capacity && call->row_keys[row] != call->keys[key])
    row = row_with_tag(call, key, row + 1);
  return row;
}

static void find_keys(void *context, int64_t task) {
  const Call own = *(const Call *)context, *call = &own;
  const int64_t first = task * KEYS_IN_TASK, end = least(first + KEYS_IN_TASK, own.count);
  for (int64_t key = first; key < end; key++) {
    prefetch_buckets(call, least(key + KEYS_AHEAD, end - 1));
    own.rows[key] = row_with_tag(call, key, 0);
    prefetch_line(own.row_keys + own.rows[key], false);
  }
  for (int64_t key = first; key < end; key++) own.rows[key] = confirmed(call, key, own.rows[key]);
}

INLINE int keys_in(const u32 *bucket) {
  int count = 0;
#pragma omp simd reduction(+ : count)
  for (int i = 0; i < BUCKET; i++) count += bucket[i] != EMPTY;
  return count;
}

INLINE i32 row_in(const Call *call, u32 slot) {
  return (slot & (((u32)1 << bit_length(call->capacity)) - 1)) - 1;
}

// Returns the slot in a key's buckets that was used longest ago, or NULL if all were used `now`.
static u32 *oldest_slot(const Call *call, int64_t key, u32 now) {
  u32 *oldest = NULL, greatest_age = 0;
  for (int side = 0; side < 2; side++) {
    u32 *bucket = bucket_of(call, key, side);
    for (int i = 0, count = keys_in(bucket); i < count; i++) {
      const u32 age = now - call->used_at[row_in(call, bucket[i])];
      oldest = age > greatest_age ? bucket + i : oldest;
      greatest_age = age > greatest_age ? age : greatest_age;
    }
  }
  return oldest;
}

// Returns the row that a new key gets, or PADDING.
static i32 place(const Call *call, int64_t key, u32 now, u32 *evicted) {
  i32 row = *call->next_row;
  while (row < call->capacity && call->used_at[row] != EMPTY) row++;
  if (row == call->capacity) *call->next_row = row;

  u32 *left = bucket_of(call, key, 0), *right = bucket_of(call, key, 1);
  const int in_left = keys_in(left), in_right = keys_in(right);
  if (in_left == BUCKET && in_right == BUCKET) return PADDING;
  u32 *slot = in_left <= in_right ? left + in_left : right + in_right;
  if (row < call->capacity) {
    *call->next_row = row + 1;
  } else {
    slot = oldest_slot(call, key, now);
    if (!slot) return PADDING;
    row = row_in(call, *slot);
    ++*evicted;
  }
  *slot = call->tags[key] | (row + 1);
  call->row_keys[row] = call->keys[key];
  call->used_at[row] = now;
  return row;
}

static void insert_keys(const Call *call, const i32 *known, const bool *is_new, u32 now,
                        i32 *fresh, u32 *evicted) {
  for (int64_t key = 0; key < call->count; key++) {
    prefetch_line(call->used_at + known[least(key + 2 * KEYS_AHEAD, call->count - 1)], true);
    if (known[key] < call->capacity) call->used_at[known[key]] = now;
  }
  memcpy(call->rows, known, call->count * sizeof *known);
  memset(fresh, PADDING, call->count * sizeof *fresh);
  *evicted = 0;
  for (int64_t key = 0; key < call->count; key++) {
    const int64_t later = least(key + KEYS_AHEAD, call->count - 1);
    if (is_new[later]) prefetch_buckets(call, later);
    if (!is_new[key]) continue;
    call->rows[key] = confirmed(call, key, row_with_tag(call, key, 0));  // It may be a repeat.
    if (call->rows[key] == call->capacity) fresh[key] = place(call, key, now, evicted);
    if (fresh[key] != PADDING) call->rows[key] = fresh[key];
  }
}

XLA_FFI_Error *handler(XLA_FFI_CallFrame *frame) {
  if (gave_version(frame)) return NULL;
  const int64_t *sizes = attribute(frame)->data;
  Call call = {.capacity = sizes[0], .count = sizes[1]};
  void **operands = frame->args.args, **results = frame->rets.rets;
  call.row_keys = take(&operands);
  call.used_at = take(&operands);
  call.buckets = take(&operands);
  call.next_row = take(&operands);
  call.keys = take(&operands);
  call.bucket_numbers = take(&operands);
  call.tags = take(&operands);

  const bool only_finds = frame->rets.size == 1;
  if (only_finds) {
    call.rows = take(&results);
    const Tasks tasks = {.others = divide_up(call.count, KEYS_IN_TASK)};
    share(frame, call.count / KEYS_FOR_THREAD, tasks, find_keys, &call);
    return NULL;
  }
  const i32 *known = take(&operands);
  const bool *is_new = take(&operands);
  const u32 *now = take(&operands);
  results += 4;  // These share the buffers of the first four operands.
  call.rows = take(&results);
  i32 *fresh = take(&results);
  insert_keys(&call, known, is_new, *now, fresh, take(&results));
  return NULL;
}
