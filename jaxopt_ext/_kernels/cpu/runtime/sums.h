// Sums the weighted rows of a run, in an order that does not depend on the threads.
//
// The including file defines `SPAN`, the most columns that are summed at once; `Terms`, which has
// the fields `runs` and `parts`; and the functions `width_of` and `term_of`.
//
// A run is summed from first to last. But one id may fill much of a batch. So the entries are cut
// into parts of a fixed size, and each part that lies within a long run is first summed by itself.

INLINE bool is_long(const Runs *runs, int64_t run) {
  return runs->starts[run + 1] - runs->starts[run] > 2 * PART;
}

// Sums `count` columns of the entries from `first` to `end`, of which there is at least one.
INLINE void sum_entries(const Terms *terms, summed_term *restrict sum, int64_t first, int64_t end,
                        int64_t column, int count) {
  stored_term buffer[SPAN] ALIGNED;
  begin_sum(sum, term_of(terms, first, column, count, buffer), count);
  for (int64_t entry = first + 1; entry < end; entry++)
    add_to_sum(sum, term_of(terms, entry, column, count, buffer), count);
}

// This serves the rare cases, so that only the common one is compiled for a known `count`.
static __attribute__((noinline)) void sum_any_entries(const Terms *terms, summed_term *sum,
                                                      int64_t first, int64_t end, int64_t column,
                                                      int count) {
  sum_entries(terms, sum, first, end, column, count);
}

static void sum_part(const Terms *terms, int64_t part) {
  const Runs *runs = &terms->runs;
  const int64_t first = part * PART, width = width_of(terms);
  const int64_t run = first_from(runs->starts, runs->count + 1, first + 1) - 1;
  const bool is_in_run = 0 <= run && run < runs->count && first + PART <= runs->starts[run + 1];
  if (is_in_run && is_long(runs, run)) {
    for (int64_t column = 0; column < width; column += SPAN) {
      summed_term *sum = terms->parts->sums + part * width + column;
      sum_any_entries(terms, sum, first, first + PART, column, least(SPAN, width - column));
    }
  }
  terms->parts->done++;
}

static __attribute__((noinline)) void sum_long_run(const Terms *terms, summed_term *sum,
                                                   int64_t first, int64_t end, int64_t column,
                                                   int count) {
  while (terms->parts->done < terms->parts->count) sched_yield();
  memset(sum, 0, count * sizeof *sum);
  for (int64_t next; first < end; first = next) {
    next = least((first / PART + 1) * PART, end);
    summed_term buffer[SPAN] ALIGNED;
    const summed_term *piece = buffer;
    if (next - first == PART) piece = terms->parts->sums + first / PART * width_of(terms) + column;
    else sum_any_entries(terms, buffer, first, next, column, count);
    EACH_COLUMN(i, count) sum[i] += piece[i];
  }
}

INLINE void sum_run(const Terms *terms, summed_term *restrict sum, int64_t run, int64_t column,
                    int count) {
  const int64_t first = terms->runs.starts[run], end = terms->runs.starts[run + 1];
  if (is_long(&terms->runs, run)) sum_long_run(terms, sum, first, end, column, count);
  else sum_entries(terms, sum, first, end, column, count);
}
