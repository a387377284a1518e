// Weighted rows, which are stored as `stored_term` and added as `summed_term`.

enum {
  PREFETCHED_BYTES = 1024,  // Of one row. The processor finds the rest by itself.
  PART = 1024,              // The entries of a part, which sums.h explains.
};

// A cast on the way, as to bfloat16, may round a row even if it ends in the type that it has.
enum { IS_SUMMED_AS_STORED = sizeof(stored_term) == sizeof(summed_term) && !CASTS };

typedef struct {
  summed_term *sums;  // A row for each part.
  int64_t count;
  _Atomic int64_t done;
} Parts;

INLINE void prefetch(const void *start, int64_t bytes, bool will_write) {
  bytes = least(bytes, PREFETCHED_BYTES);
#pragma GCC unroll 16
  for (int64_t offset = 0; offset < bytes; offset += CACHE_LINE)
    prefetch_line((const char *)start + offset, will_write);
  // XLA aligns an array to a cache line, but a row of this size may still reach into one more.
  if (bytes % CACHE_LINE && CACHE_LINE % bytes)
    prefetch_line((const char *)start + bytes - 1, will_write);
}

typedef struct {
  const stored_term *row;  // If `is_zero`, this is the first row, and is only prefetched.
  bool is_zero;            // Zeros stand in for the row.
  summed_term weight;
} Term;

// Returns row `index` of `array[rows][width]`, or zeros if the index is out of range.
INLINE Term term_at(const stored_term *array, int64_t rows, int64_t width, int64_t index,
                    summed_term weight) {
  const bool is_zero = (u64)index >= (u64)rows;
  return (Term){array + (is_zero ? 0 : index) * width, is_zero, weight};
}

// Sets `sum` to `count` columns of a term. With a weight of 1, the row keeps its bits.
INLINE void begin_sum(summed_term *restrict sum, Term term, int64_t count) {
  const stored_term *restrict row = term.row;
  if (term.is_zero) {
    EACH_COLUMN(i, count) sum[i] = term.weight * 0;
  } else if (term.weight == 1 && IS_SUMMED_AS_STORED) {
    memcpy(sum, row, count * sizeof *sum);
  } else {
    EACH_COLUMN(i, count) sum[i] = term.weight * WIDEN_TERM(row[i]);
  }
}

INLINE void add_to_sum(summed_term *restrict sum, Term term, int64_t count) {
  const stored_term *restrict row = term.row;
  if (!term.is_zero) {
    EACH_COLUMN(i, count) sum[i] += term.weight * WIDEN_TERM(row[i]);
  } else if (!isfinite(term.weight)) {
    EACH_COLUMN(i, count) sum[i] = NAN;
  }
}
