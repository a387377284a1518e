// Reads a leaf's gradient in at least float32, summing the rows of repeated ids.
//
// An entry is one of the sorted ids, and a run is all the entries of one id (runs.h). Segments are
// defined in tile.h, and a leaf's bags and weights in leaf.h.

enum { ENTRIES_AHEAD = 8, FACTORS_AHEAD = 32 };

INLINE void copy(void *to, const void *from, int64_t count, int size) {
  if (count == 1) memcpy(to, from, size);  // This compiles to one move, with no call.
  else memcpy(to, from, count * size);
}

static void widen(summed_term *restrict to, const stored_term *restrict from, int count) {
  if (sizeof *to == sizeof *from) {
    copy(to, from, count, sizeof *to);
    return;
  }
  EACH_COLUMN(i, count) to[i] = WIDEN_TERM(from[i]);
}

INLINE Term term_of_entry(const Leaf *leaf, int64_t entry) {
  const int64_t i = leaf->runs.entries[entry].position, width = leaf->is.width;
  if (!leaf->bags) return (Term){leaf->grad + i * width, .weight = 1};
  if (!leaf->weights) return term_at(leaf->grad, leaf->is.bags, width, i, leaf->weight);
  return term_at(leaf->grad, leaf->is.bags, width, leaf->bags[i], leaf->weights[i]);
}

INLINE const stored_term *row_of_entry(const Leaf *leaf, int64_t entry) {
  return term_of_entry(leaf, entry).row;
}

// Prefetches the bag and the weight of a later entry, which are needed to prefetch its row.
INLINE void prefetch_factors(const Leaf *leaf, int64_t entry) {
  if (!leaf->weights) return;
  const int64_t later = least(entry + FACTORS_AHEAD, leaf->runs.starts[leaf->runs.count] - 1);
  __builtin_prefetch(leaf->bags + leaf->runs.entries[later].position);
  __builtin_prefetch(leaf->weights + leaf->runs.entries[later].position);
}

// Prefetches the first repeats of a run, which `sum_run` needs too soon to prefetch them itself.
INLINE void prefetch_repeats(const Leaf *leaf, int64_t run) {
  const int64_t start = leaf->runs.starts[run];
  const int64_t end = least(leaf->runs.starts[run + 1], start + 1 + ENTRIES_AHEAD);
  prefetch_factors(leaf, start);
  for (int64_t entry = start + 1; entry < end; entry++) {
    prefetch_factors(leaf, entry);
    prefetch(row_of_entry(leaf, entry), leaf->is.width * sizeof(stored_term));
  }
}

// Sums `count` columns of a run's rows, in the order in which their ids were given.
static void sum_run(const Leaf *leaf, summed_term *restrict sum, int64_t run, int64_t column,
                    int count) {
  const int64_t start = leaf->runs.starts[run], end = leaf->runs.starts[run + 1];
  begin_sum(sum, term_of_entry(leaf, start), column, count);
  for (int64_t entry = start + 1; entry < end; entry++) {
    prefetch_factors(leaf, entry);
    if (entry + ENTRIES_AHEAD < end)
      prefetch(row_of_entry(leaf, entry + ENTRIES_AHEAD) + column, count * sizeof(stored_term));
    add_to_sum(sum, term_of_entry(leaf, entry), column, count);
  }
}

// Gives the gradient of a step on all rows: zeros, except where the segment overlaps a listed row.
static void sum_overlapping_runs(const Leaf *leaf, summed_term *grad, const Segment *segment) {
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
INLINE void read_gradient(const Leaf *leaf, const Segment *segment, summed_term *buffer) {
  if (leaf->is.kind == DENSE) widen(buffer, leaf->grad + segment->stored, segment->count);
  else if (leaf->is.kind == ALL_ROWS) sum_overlapping_runs(leaf, buffer, segment);
  else sum_run(leaf, buffer, segment->run, segment->column, segment->count);
}

// Returns a segment's gradient in place, or NULL if it must be summed, weighted or widened.
INLINE const summed_term *ready_gradient(const Leaf *leaf, const Segment *segment) {
  if (sizeof(stored_term) != sizeof(summed_term) || leaf->is.kind == ALL_ROWS) return NULL;
  if (leaf->is.kind == DENSE) return (const void *)(leaf->grad + segment->stored);
  const i32 start = leaf->runs.starts[segment->run], end = leaf->runs.starts[segment->run + 1];
  const Term first = term_of_entry(leaf, start);
  return end - start == 1 && is_plain(first) ? (const void *)(first.row + segment->column) : NULL;
}
