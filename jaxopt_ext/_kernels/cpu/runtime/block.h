// What a printed formula works on: a block of lines, and the spans that hold their elements.
//
// A line is the elements that share their row slots and their group sums, which is usually a row.
// What is computed once for each line is computed for a whole block at once, so that it fills a
// vector. What is computed for each element runs over one span at a time, which is elements that
// lie side by side in memory. There are two layouts, shown for a block of three lines:
//
//     a a a a   b b b b   c c c c      Each span is a line, or a piece of a long one.
//     a b c   a b c   a b c   a b c    ACROSS: each span has one element of each line.
//
// Lines lie across if groups run along another axis than the last. So do those of a dense leaf
// whose rule has no groups and no row slots, where each element is a line.

enum { LANES = 16 };  // Loops over lines run in whole steps of this.

typedef struct {
  const real *floats, *history;  // The step's scalars, and its history.
  const u32 *integers;
  u32 salt;
  real group_size;
  Constants constants;

  int lines;
  real old_slots[ARRAYS][LINES] ALIGNED, new_slots[ARRAYS][LINES];  // Also of narrower types.
  u32 row_index[LINES];
  real sums[SUMS + 1][LINES];
  LineValues of_lines;
  real terms[SUMS + 1][SPAN] ALIGNED;  // One span's terms of each sum.
  real kept[KEPT + 1][SPAN];           // Costly values that one stage keeps for later ones.
} Block;

typedef struct {
  int line, count;
  int kept_at;  // Where its elements begin in `Block.kept`.
  u32 index;    // The flat index of its first element in the whole leaf, modulo 2^32.
  const summed_term *grad;
  char *at[ARRAYS];
} Span;

#define EACH_LINE(i, block)                                                    \
  for (int first = 0; first < (ACROSS ? block->lines : LANES); first += LANES) \
    _Pragma("omp simd") for (int i = first; i < first + LANES; i++)

// Sums in an order that depends on neither the processor nor the compiler.
INLINE real total(const real *terms, int count) {
  real sum = 0;
  int done = 0;
  if (count >= LANES) {
    real lanes[LANES];
    memcpy(lanes, terms, sizeof lanes);
    for (done = LANES; done + LANES <= count; done += LANES)
      EACH_COLUMN(i, LANES) lanes[i] += terms[done + i];
    EACH_COLUMN(i, 8) lanes[i] += lanes[8 + i];
    EACH_COLUMN(i, 4) lanes[i] += lanes[4 + i];
    sum = (lanes[0] + lanes[2]) + (lanes[1] + lanes[3]);
  }
  for (; done < count; done++) sum += terms[done];
  return sum;
}

// Adds each of a span's terms to the sum of its line.
INLINE void add_up(real *restrict sums, const real *restrict terms, const Span *span) {
  if (ACROSS) {
    EACH_COLUMN(i, span->count) sums[i] += terms[i];
  } else {
    sums[span->line] += total(terms, span->count);
  }
}

INLINE real greater(real a, real b) {
  return sizeof(real) == sizeof(f32) ? max_f32(a, b) : (real)max_f64(a, b);
}

INLINE real greatest(const real *terms, int count) {
  real found = -INFINITY;
  int done = 0;
  if (count >= LANES) {
    real lanes[LANES];
    memcpy(lanes, terms, sizeof lanes);
    for (done = LANES; done + LANES <= count; done += LANES)
      EACH_COLUMN(i, LANES) lanes[i] = greater(lanes[i], terms[done + i]);
    EACH_COLUMN(i, 8) lanes[i] = greater(lanes[i], lanes[8 + i]);
    EACH_COLUMN(i, 4) lanes[i] = greater(lanes[i], lanes[4 + i]);
    found = greater(greater(lanes[0], lanes[2]), greater(lanes[1], lanes[3]));
  }
  for (; done < count; done++) found = greater(found, terms[done]);
  return found;
}

// Raises the maximum of each line to that of its terms in a span.
INLINE void keep_greatest(real *restrict maxima, const real *restrict terms, const Span *span) {
  if (ACROSS) {
    EACH_COLUMN(i, span->count) maxima[i] = greater(maxima[i], terms[i]);
  } else {
    maxima[span->line] = greater(maxima[span->line], greatest(terms, span->count));
  }
}
