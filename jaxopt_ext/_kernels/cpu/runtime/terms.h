// Sums of weighted rows, which are stored as `stored_term` and added as `summed_term`.

enum { PREFETCHED_BYTES = 1024 };

INLINE void prefetch(const void *start, int64_t bytes) {
  bytes = least(bytes, PREFETCHED_BYTES);
  for (int64_t offset = 0; offset < bytes; offset += CACHE_LINE)
    prefetch_far((const char *)start + offset);
  prefetch_far((const char *)start + bytes - 1);  // An unaligned row spans one more line.
}

typedef struct {
  const stored_term *row;  // It points to valid memory even if `is_zero`.
  bool is_zero;            // Zeros stand in for the row.
  summed_term weight;
} Term;

// Returns row `index` of `array[rows][width]`, or zeros if the index is out of range.
INLINE Term term_at(const stored_term *array, int64_t rows, int64_t width, int64_t index,
                    summed_term weight) {
  const bool is_zero = index < 0 || index >= rows;
  return (Term){array + (is_zero ? 0 : index) * width, is_zero, weight};
}

// Returns whether the term equals its stored row.
INLINE bool is_plain(Term term) { return !term.is_zero && term.weight == 1; }

#define EACH_COLUMN(i, count) _Pragma("omp simd") for (int64_t i = 0; i < count; i++)

// Sets `sum` to `count` columns of a term. A plain row keeps its bits.
INLINE void begin_sum(summed_term *restrict sum, Term term, int64_t column, int64_t count) {
  const stored_term *restrict row = term.row + column;
  if (is_plain(term)) {
    EACH_COLUMN(i, count) sum[i] = WIDEN_TERM(row[i]);
  } else if (term.is_zero) {
    EACH_COLUMN(i, count) sum[i] = term.weight * 0;
  } else {
    EACH_COLUMN(i, count) sum[i] = term.weight * WIDEN_TERM(row[i]);
  }
}

INLINE void add_to_sum(summed_term *restrict sum, Term term, int64_t column, int64_t count) {
  const stored_term *restrict row = term.row + column;
  if (!term.is_zero) {
    EACH_COLUMN(i, count) sum[i] += term.weight * WIDEN_TERM(row[i]);
  } else if (!isfinite(term.weight)) {
    EACH_COLUMN(i, count) sum[i] = NAN;
  }
}
