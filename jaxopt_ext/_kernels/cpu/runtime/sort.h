// The function that XLA calls to sort ids into runs (runs.h). sort.py lays out its operands.
//
// It is a radix sort, which keeps equal ids in their order. Each thread has a slice of the ids, and
// all go through the same phases: one that reads them, two for each digit, and two that find the
// runs. An id outside the table is padding. It is sorted as the first id beyond the table, and
// gets no run. Ids that are already in order skip the phases for digits.
#include "arithmetic.h"
#include "ffi.h"
#include "pages.h"
#include "runs.h"
#include "threads.h"

enum {
  MOST_DIGIT_BITS = 11,  // The counts of a digit's values fit in the L1 cache.
  IDS_IN_SLICE = 65536,  // Sharing fewer ids costs more in traffic between caches than it gains.
  MOST_SLICES = 32,      // Each slice reads the counts of all the others.
};

typedef struct {
  i32 counts[1 << MOST_DIGIT_BITS];  // How many of the slice's ids have each value of the digit.
  i32 runs;                          // How many runs begin in the slice.
} Slice;

typedef struct {
  const i32 *ids;
  int64_t count, rows;
  Sorted *sorted;
  int digits, digit_bits;
  int64_t slice_count;
  _Atomic int64_t done;
  Slice *slices;
} Sort;

typedef struct {
  int64_t first, end;
} Range;

static Range range_of(const Sort *sort, int64_t slice) {
  const int64_t count = sort->count, slices = sort->slice_count;
  return (Range){slice * count / slices, (slice + 1) * count / slices};
}

// Returns the entries as they are once so many digits have been sorted.
static Entry *entries_after(const Sort *sort, int digits) {
  return half_of(sort->sorted, sort->count, digits % 2);
}

static void read_ids(const Sort *sort, Range range) {
  Entry *restrict entries = entries_after(sort, 0);
  const u32 *restrict ids = (const u32 *)sort->ids, rows = sort->rows;
#pragma omp simd
  for (int64_t i = range.first; i < range.end; i++) {
    entries[i].id = ids[i] < rows ? ids[i] : rows;
    entries[i].position = i;
  }
}

static void count_digit(Sort *sort, int64_t slice, int digit) {
  const Range range = range_of(sort, slice);
  const Entry *restrict entries = entries_after(sort, digit);
  const int shift = digit * sort->digit_bits, mask = (1 << sort->digit_bits) - 1;
  i32 *restrict counts = sort->slices[slice].counts;
  memset(counts, 0, (mask + 1) * sizeof *counts);
  for (int64_t i = range.first; i < range.end; i++) counts[entries[i].id >> shift & mask]++;
}

static void move_by_digit(const Sort *sort, int64_t slice, int digit) {
  const int shift = digit * sort->digit_bits, mask = (1 << sort->digit_bits) - 1;
  i32 places[1 << MOST_DIGIT_BITS], start = 0;  // Where the slice's next id with each value goes.
  for (int value = 0; value <= mask; value++) {
    for (int64_t other = 0; other < sort->slice_count; other++) {
      if (other == slice) places[value] = start;
      start += sort->slices[other].counts[value];
    }
  }
  const Range range = range_of(sort, slice);
  const Entry *restrict from = entries_after(sort, digit);
  Entry *restrict to = entries_after(sort, digit + 1);
  for (int64_t i = range.first; i < range.end; i++) {
    const i32 place = places[from[i].id >> shift & mask]++;
    to[place] = from[i];
    __builtin_prefetch((const void *)((uintptr_t)(to + place) + CACHE_LINE), 1);
  }
}

static i32 id_before(const Entry *entries, Range range) {
  return range.first ? entries[range.first - 1].id : -1;
}

static void count_runs(Sort *sort, int64_t slice) {
  const Range range = range_of(sort, slice);
  const Entry *entries = entries_after(sort, sort->digits);
  i32 runs = range.first < range.end && entries[range.first].id != id_before(entries, range);
#pragma omp simd reduction(+ : runs)
  for (int64_t i = range.first + 1; i < range.end; i++)
    runs += entries[i].id != entries[i - 1].id;
  sort->slices[slice].runs = runs;
}

// Notes the id and the start of each run.
static void list_runs(const Sort *sort, int64_t slice) {
  const Range range = range_of(sort, slice);
  const Entry *restrict entries = entries_after(sort, sort->digits);
  i32 *restrict ids = (i32 *)entries_after(sort, sort->digits + 1);
  i32 *restrict starts = ids + sort->count + 1;
  int64_t run = 0;
  for (int64_t other = 0; other < slice; other++) run += sort->slices[other].runs;
  const int64_t end = run + sort->slices[slice].runs;
  i32 previous = id_before(entries, range);
  for (int64_t i = range.first; run < end; i++) {  // A branch here would often be mispredicted.
    ids[run] = entries[i].id;
    starts[run] = i;
    run += entries[i].id != previous;
    previous = entries[i].id;
  }
  if (slice == sort->slice_count - 1) {
    const bool has_padding = sort->count && entries[sort->count - 1].id == sort->rows;
    starts[end] = sort->count;
    *sort->sorted = (Sorted){end - has_padding, sort->digits % 2};
  }
}

// Tasks begin in order, so each waits only for tasks that are under way.
static void do_task(void *context, int64_t task) {
  Sort *sort = context;
  const int64_t phase = task / sort->slice_count, slice = task % sort->slice_count;
  while (sort->done < task - slice) sched_yield();
  if (phase == 0) read_ids(sort, range_of(sort, slice));
  else if (phase == 2 * sort->digits + 2) list_runs(sort, slice);
  else if (phase == 2 * sort->digits + 1) count_runs(sort, slice);
  else if (phase % 2) count_digit(sort, slice, phase / 2);
  else move_by_digit(sort, slice, phase / 2 - 1);
  sort->done++;
}

// The ids that number jagged bags usually are in order. They are compared as unsigned, so negative
// padding is in order only at the end.
static bool are_in_order(const u32 *ids, int64_t count) {
  for (int64_t i = 1; i < count; i++)
    if (ids[i] < ids[i - 1]) return false;
  return true;
}

// sort.py passes these in this order.
typedef struct {
  int64_t count, rows;
} Sizes;

XLA_FFI_Error *handler(XLA_FFI_CallFrame *frame) {
  if (gave_version(frame)) return NULL;
  const Sizes is = *(const Sizes *)attribute(frame)->data;
  const int64_t most = least(pool_size(frame), MOST_SLICES);
  const int64_t slice_count = is.count < IDS_IN_SLICE ? 1 : least(is.count / IDS_IN_SLICE, most);
  Slice slices[slice_count];
  Sort sort = {.count = is.count, .rows = is.rows, .slice_count = slice_count, .slices = slices};

  void **operands = frame->args.args, **results = frame->rets.rets;
  sort.ids = take(&operands);
  sort.sorted = take(&results);
  prefer_huge_pages(sort.sorted, 2 * is.count * sizeof(Entry));
  // Each digit costs time for each of its values too, so few ids get small digits.
  const int bits = bit_length(is.rows | 1);
  sort.digits = divide_up(bits, least(bit_length(is.count | 16), MOST_DIGIT_BITS));
  sort.digit_bits = divide_up(bits, sort.digits);
  if (are_in_order((const u32 *)sort.ids, is.count)) sort.digits = 0;

  const int64_t phases = 2 * sort.digits + 3;
  share(frame, slice_count, (Tasks){.ordered = phases * slice_count}, do_task, &sort);
  return NULL;
}
