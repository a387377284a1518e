// Reads a leaf's gradient in at least float32, summing the rows of repeated ids.

enum { CACHE_LINE = 64, PREFETCHED_BYTES = 1024, ENTRIES_AHEAD = 8 };

INLINE void prefetch(const void *start, int64_t bytes) {
  const uintptr_t end = (uintptr_t)start + least(bytes, PREFETCHED_BYTES);
  for (uintptr_t line = (uintptr_t)start & -CACHE_LINE; line < end; line += CACHE_LINE)
    __builtin_prefetch((const void *)line);
}

INLINE void copy(void *to, const void *from, int64_t count, int size) {
  if (count == 1) memcpy(to, from, size);  // One move, where a call would cost far more.
  else memcpy(to, from, count * size);
}

static void widen(summed_grad *restrict to, const stored_grad *restrict from, int count) {
  if (sizeof *to == sizeof *from) {
    copy(to, from, count, sizeof *to);
    return;
  }
#pragma omp simd
  for (int i = 0; i < count; i++) to[i] = WIDEN_GRAD(from[i]);
}

INLINE const stored_grad *row_of_entry(const Leaf *leaf, int64_t entry) {
  return leaf->grad + leaf->runs.entries[entry].position * leaf->is.width;
}

// Those of a run's repeats that `sum_run` reaches too soon to prefetch them itself.
INLINE void prefetch_repeats(const Leaf *leaf, int64_t run) {
  const int64_t start = leaf->runs.starts[run];
  const int64_t end = least(leaf->runs.starts[run + 1], start + 1 + ENTRIES_AHEAD);
  for (int64_t entry = start + 1; entry < end; entry++)
    prefetch(row_of_entry(leaf, entry), leaf->is.width * sizeof(stored_grad));
}

// Sums `count` columns of a run's rows, in the order in which their ids were given.
static void sum_run(const Leaf *leaf, summed_grad *restrict sum, int64_t run, int64_t column,
                    int count) {
  const int64_t start = leaf->runs.starts[run], end = leaf->runs.starts[run + 1];
  widen(sum, row_of_entry(leaf, start) + column, count);
  for (int64_t entry = start + 1; entry < end; entry++) {
    if (entry + ENTRIES_AHEAD < end)
      prefetch(row_of_entry(leaf, entry + ENTRIES_AHEAD) + column, count * sizeof(stored_grad));
    const stored_grad *restrict repeat = row_of_entry(leaf, entry) + column;
#pragma omp simd
    for (int i = 0; i < count; i++) sum[i] += WIDEN_GRAD(repeat[i]);
  }
}

// For lazy=False: zeros, but for the listed rows that the segment overlaps.
static void sum_overlapping_runs(const Leaf *leaf, summed_grad *grad, const Segment *segment) {
  const int64_t width = leaf->is.width, start = segment->stored, end = start + segment->count;
  memset(grad, 0, segment->count * sizeof *grad);
  int64_t run = first_run_from(&leaf->runs, leaf->first_row + start / width);
  for (; run < leaf->runs.count && row_of_run(leaf, run) * width < end; run++) {
    int64_t row_start = row_of_run(leaf, run) * width;
    int64_t from = row_start > start ? row_start : start, to = least(row_start + width, end);
    sum_run(leaf, grad + (from - start), run, from - row_start, to - from);
  }
}

// Writes a segment's gradient to `buffer`.
INLINE void read_gradient(const Leaf *leaf, const Segment *segment, summed_grad *buffer) {
  if (leaf->is.kind == DENSE) widen(buffer, leaf->grad + segment->stored, segment->count);
  else if (leaf->is.kind == ALL_ROWS) sum_overlapping_runs(leaf, buffer, segment);
  else sum_run(leaf, buffer, segment->run, segment->column, segment->count);
}

// A segment's gradient where it was given, if it needs neither summing nor widening.
INLINE const summed_grad *ready_gradient(const Leaf *leaf, const Segment *segment) {
  if (sizeof(stored_grad) != sizeof(summed_grad) || leaf->is.kind == ALL_ROWS) return NULL;
  if (leaf->is.kind == DENSE) return (const void *)(leaf->grad + segment->stored);
  const i32 start = leaf->runs.starts[segment->run], end = leaf->runs.starts[segment->run + 1];
  return end - start > 1 ? NULL : (const void *)(row_of_entry(leaf, start) + segment->column);
}
