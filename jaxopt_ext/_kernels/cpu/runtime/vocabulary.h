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
  EVICTIONS_AHEAD = 3,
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

INLINE u32 lower(u32 a, u32 b) { return a < b ? a : b; }

// Returns the lowest row from `first` on that has the key's tag, or else the capacity.
INLINE u32 row_with_tag(const Call *call, int64_t key, u32 first) {
  const u32 *left = bucket_of(call, key, 0), *right = bucket_of(call, key, 1);
  const u32 tag = call->tags[key], offset = first + 1;
  u32 beyond[BUCKET];  // How far beyond `first`. Lower rows and other tags give large numbers.
  EACH_COLUMN(i, BUCKET) beyond[i] = lower((left[i] ^ tag) - offset, (right[i] ^ tag) - offset);
  EACH_COLUMN(i, 8) beyond[i] = lower(beyond[i], beyond[8 + i]);
  EACH_COLUMN(i, 4) beyond[i] = lower(beyond[i], beyond[4 + i]);
  const u32 nearest = lower(lower(beyond[0], beyond[2]), lower(beyond[1], beyond[3]));
  return first + lower(nearest, call->capacity - first);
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

// A bucket fills from its start.
INLINE int keys_in(const u32 *bucket) {
  int count = 0;
  for (int step = BUCKET / 2; step; step /= 2)
    count += bucket[count + step - 1] != EMPTY ? step : 0;
  return count + (bucket[count] != EMPTY);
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

INLINE void prefetch_ages(const Call *call, int64_t key) {
  for (int side = 0; side < 2; side++) {
    const u32 *bucket = bucket_of(call, key, side);
    for (int i = 0; i < BUCKET; i++) prefetch_line(call->used_at + row_in(call, bucket[i]), false);
  }
}

static void touch(const Call *call, u32 now) {
  for (int64_t key = 0; key < call->count; key++) {
    prefetch_line(call->used_at + call->rows[least(key + 4 * KEYS_AHEAD, call->count - 1)], true);
    u32 ignored, *used_at = call->used_at + call->rows[key];
    *(call->rows[key] < call->capacity ? used_at : &ignored) = now;
  }
}

// Places the new keys among `count` from `first` on, and returns how many others they evicted.
static u32 insert_keys(const Call *call, int64_t first, int64_t count, const bool *is_new, u32 now,
                       i32 *fresh) {
  int64_t new_keys[KEYS_IN_TASK], new_count = 0;
  for (int64_t key = first; key < first + count; key++) {  // A branch would often be mispredicted.
    new_keys[new_count] = key;
    new_count += is_new[key];
  }
  u32 evicted = 0;
  for (int64_t i = 0; i < new_count; i++) {
    prefetch_buckets(call, new_keys[least(i + KEYS_AHEAD, new_count - 1)]);
    const bool is_full = *call->next_row == call->capacity;
    if (is_full) prefetch_ages(call, new_keys[least(i + EVICTIONS_AHEAD, new_count - 1)]);
    const int64_t key = new_keys[i];
    call->rows[key] = confirmed(call, key, row_with_tag(call, key, 0));  // It may be a repeat.
    if (call->rows[key] == call->capacity) fresh[key] = place(call, key, now, &evicted);
    if (fresh[key] != PADDING) call->rows[key] = fresh[key];
  }
  return evicted;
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
  u32 *evicted = take(&results);
  memcpy(call.rows, known, call.count * sizeof *known);
  memset(fresh, PADDING, call.count * sizeof *fresh);
  touch(&call, *now);
  *evicted = 0;
  for (int64_t first = 0; first < call.count; first += KEYS_IN_TASK) {
    const int64_t count = least(KEYS_IN_TASK, call.count - first);
    *evicted += insert_keys(&call, first, count, is_new, *now, fresh);
  }
  return NULL;
}
