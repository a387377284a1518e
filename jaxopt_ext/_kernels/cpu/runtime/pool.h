// The function that XLA calls for sums of weighted rows, or, if SQUARED, for the sum of their
// squares alone. pool.py lays out its operands.
#include "ffi.h"
#include "runs.h"
#include "threads.h"

// How far ahead rows are prefetched. The values were tuned on a Zen 5 and on a Zen 3.
#ifdef __AVX512F__
enum { BYTES_AHEAD = 8192 };
#else
enum { BYTES_AHEAD = 3072 };
#endif

enum {
  MOST_ROWS_AHEAD = 32,   // This limits the prefetching of narrow rows.
  COLUMNS_AT_ONCE = 64,   // The sums of so many columns stay in registers.
  READS_POSITION = ARRAYS > 1,  // The rows lag, and are brought up to date as they are read.
};

// pool.py passes these in this order.
typedef struct {
  int64_t rows, width, ids, bags, is_jagged;
} Sizes;

typedef struct {
  Sizes is;
  const char *arrays[ARRAYS];  // The table, and any slots that bring its rows up to date.
  const real *history;
  const i32 *ids;
  const summed_term *weights;
  stored_sum *sums;
  Runs runs;  // If the bags are jagged, there is a run for each that is not empty.
  int64_t chunks, ahead;
  double *squares;  // The sum of squares of each chunk.
} Pool;

static double total(const double *terms, int64_t count) {
  double sum = 0;
  for (int64_t i = 0; i < count; i++) sum += terms[i];
  return sum;
}

// Returns where a run begins among the entries, which are the ids in the order of their bags.
INLINE int64_t start_of(const Pool *pool, int64_t run, int64_t length) {
  return pool->is.is_jagged ? pool->runs.starts[run] : run * length;
}

INLINE int64_t place_of(const Pool *pool, int64_t entry) {
  return pool->is.is_jagged ? pool->runs.entries[entry].position : entry;
}

INLINE void prefetch_row(const Pool *pool, int64_t entry, int64_t column, int64_t count) {
  const int64_t row = pool->ids[place_of(pool, entry)];
  if (row < 0 || row >= pool->is.rows) return;
#pragma GCC unroll 16
  for (int k = 0; k < ARRAYS; k++) {
    const int64_t size = ARRAY[k].size;
    if (ARRAY[k].per_row) prefetch_far(pool->arrays[k] + row * size);
    else prefetch(pool->arrays[k] + (row * pool->is.width + column) * size, count * size);
  }
}

// Returns `count` columns of an entry's row. A lagging row is brought up to date in `buffer`.
INLINE Term term_of(const Pool *pool, int64_t entry, int64_t column, int64_t count,
                    stored_term *buffer) {
  const int64_t i = place_of(pool, entry), row = pool->ids[i], width = pool->is.width;
  Term term = term_at((const void *)pool->arrays[0], pool->is.rows, width, row, pool->weights[i]);
  term.row += column;
  if (!READS_POSITION || term.is_zero) return term;
  read_position(pool->arrays, pool->history, row, row * width + column, count, buffer);
  term.row = buffer;
  return term;
}

// Sums `count` columns of the entries from `start` to `end`, and prefetches up to the entry `last`.
INLINE void sum_bag(const Pool *pool, summed_term *sum, int64_t start, int64_t end, int64_t last,
                    int64_t column, int64_t count) {
  stored_term buffer[COLUMNS_AT_ONCE] __attribute__((aligned(CACHE_LINE)));
  for (int64_t entry = start; entry < end; entry++) {
    prefetch_row(pool, least(entry + pool->ahead, last), column, count);
    const Term term = term_of(pool, entry, column, count, buffer);
    if (entry == start) begin_sum(sum, term, 0, count);
    else add_to_sum(sum, term, 0, count);
  }
}

// Sums a chunk, which is a range of whole bags that one thread takes. The ranges do not depend on
// the number of threads, so neither do the bits of the result.
static void sum_chunk(void *context, int64_t chunk) {
  const Pool pool = *(Pool *)context;
  const int64_t runs = pool.is.is_jagged ? pool.runs.count : pool.is.bags;
  const int64_t first = chunk * runs / pool.chunks, end = (chunk + 1) * runs / pool.chunks;
  const int64_t length = pool.is.ids / pool.is.bags, last = start_of(&pool, end, length) - 1;
  summed_term sum[COLUMNS_AT_ONCE] __attribute__((aligned(CACHE_LINE)));
  double squares[COLUMNS_AT_ONCE] __attribute__((aligned(CACHE_LINE))) = {0};
  for (int64_t run = first; run < end; run++) {
    const int64_t start = start_of(&pool, run, length), stop = start_of(&pool, run + 1, length);
    const int64_t bag = pool.is.is_jagged ? pool.runs.ids[run] : run;
    for (int64_t column = 0; column < pool.is.width; column += COLUMNS_AT_ONCE) {
      const int64_t count = least(COLUMNS_AT_ONCE, pool.is.width - column);
      // A constant count unrolls the loops, so the processor can load several rows at once.
      if (count == COLUMNS_AT_ONCE) sum_bag(&pool, sum, start, stop, last, column, COLUMNS_AT_ONCE);
      else sum_bag(&pool, sum, start, stop, last, column, count);
      if (SQUARED) {
        EACH_COLUMN(i, count) squares[i] += sum[i] * sum[i];
      } else {
        stored_sum *result = pool.sums + bag * pool.is.width + column;
        EACH_COLUMN(i, count) result[i] = NARROW_SUM(sum[i]);
      }
    }
  }
  if (SQUARED) pool.squares[chunk] = total(squares, least(COLUMNS_AT_ONCE, pool.is.width));
}

XLA_FFI_Error *handler(XLA_FFI_CallFrame *frame) {
  if (gave_version(frame)) return NULL;
  void **operands = frame->args.args, **results = frame->rets.rets, *memory = NULL;
  double squares[MOST_CHUNKS];
  const Sizes is = *(const Sizes *)attribute(frame)->data;
  Pool pool = {.is = is, .sums = take(&results), .squares = squares};
  for (int k = 0; k < ARRAYS; k++) pool.arrays[k] = take(&operands);
  if (READS_POSITION) pool.history = take(&operands);
  pool.ids = take(&operands);
  pool.weights = take(&operands);
  if (is.is_jagged) {
    memory = malloc(bytes_for_runs(is.ids));
    if (!memory) return out_of_memory(frame);
    pool.runs = find_runs(take(&operands), NULL, is.ids, is.bags, memory);
    const bool has_empty_bags = !SQUARED && pool.runs.count < is.bags;
    if (has_empty_bags) memset(pool.sums, 0, is.bags * is.width * sizeof(stored_sum));
  }
  const int64_t cost = is.ids * (is.width + COST_OF_ROW) * (READS_POSITION ? 3 : 1);
  int64_t row_bytes = 0;
  for (int k = 0; k < ARRAYS; k++)
    row_bytes += ARRAY[k].size * (ARRAY[k].per_row ? 1 : least(is.width, COLUMNS_AT_ONCE));
  pool.ahead = least(divide_up(BYTES_AHEAD, row_bytes), MOST_ROWS_AHEAD);
  pool.chunks = chunks_for(cost);
  share(frame, cost / COST_OF_CHUNK, pool.chunks, sum_chunk, &pool);
  if (SQUARED) *pool.sums = NARROW_SUM((summed_term)total(squares, pool.chunks));
  free(memory);
  return NULL;
}
