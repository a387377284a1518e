// The function that XLA calls for sums of weighted rows, or, if SQUARED, for the sum of their
// squares alone. pool.py lays out its operands.
#include "ffi.h"
#include "pages.h"
#include "runs.h"
#include "threads.h"

// How far ahead rows are prefetched. The values were tuned on a Zen 5 and on a Zen 3.
#ifdef __AVX512F__
enum { BYTES_AHEAD = 8192 };
#else
enum { BYTES_AHEAD = 3072 };
#endif

enum {
  MOST_ROWS_AHEAD = 48,         // This limits the prefetching of narrow rows.
  RESULTS_AHEAD = 16,           // How far ahead the rows of the result are prefetched.
  SPAN = 256,                   // So many columns are summed at once.
  READS_POSITION = ARRAYS > 1,  // The rows lag, and are brought up to date as they are read.
};

// pool.py passes these in this order.
typedef struct {
  int64_t rows, width, ids, bags;
} Sizes;

typedef struct {
  Sizes is;
  const char *arrays[ARRAYS];  // The table, and any slots that bring its rows up to date.
  const real *history;
  const i32 *ids;
  const summed_term *weights;
  stored_sum *sums;
  Runs runs;  // If the ids are sorted by their bags, each bag that is not empty has a run.
  Parts *parts;
  int64_t chunks;
  double *squares;  // The sum of squares of each chunk.
} Pool;

typedef Pool Terms;

INLINE int64_t width_of(const Pool *pool) { return WIDTH ? WIDTH : pool->is.width; }

INLINE int64_t rows_ahead(const Pool *pool) {
  int64_t bytes = 0;
  EACH_ARRAY(k) bytes += ARRAY[k].size * (ARRAY[k].per_row ? 1 : least(width_of(pool), SPAN));
  return least(divide_up(BYTES_AHEAD, bytes), MOST_ROWS_AHEAD);
}

INLINE int64_t position_of(const Pool *pool, int64_t index) {
  return IS_SORTED ? pool->runs.entries[index].position : index;
}

INLINE void prefetch_row(const Pool *pool, int64_t index, int64_t column, int64_t count) {
  const int64_t row = pool->ids[position_of(pool, least(index, pool->is.ids - 1))];
  if ((u64)row >= (u64)pool->is.rows) return;
  EACH_ARRAY(k) {
    const int64_t size = ARRAY[k].size;
    if (ARRAY[k].per_row) prefetch_line(pool->arrays[k] + row * size, false);
    else prefetch(pool->arrays[k] + (row * width_of(pool) + column) * size, count * size, false);
  }
}

// Returns `count` columns of an entry's row. A lagging row is brought up to date in `buffer`.
INLINE Term term_of(const Pool *pool, int64_t index, int64_t column, int count,
                    stored_term *buffer) {
  if (IS_SORTED) {
    const int64_t later = position_of(pool, least(index + 2 * MOST_ROWS_AHEAD, pool->is.ids - 1));
    __builtin_prefetch(pool->ids + later);
    __builtin_prefetch(pool->weights + later);
  }
  prefetch_row(pool, index + rows_ahead(pool), column, count);
  const int64_t position = position_of(pool, index);
  const int64_t row = pool->ids[position], width = width_of(pool);
  const summed_term weight = pool->weights[position];
  Term term = term_at((const void *)pool->arrays[0], pool->is.rows, width, row, weight);
  term.row += column;
  if (!READS_POSITION || term.is_zero) return term;
  read_position(pool->arrays, pool->history, row, row * width + column, count, buffer);
  term.row = buffer;
  return term;
}

#include "sums.h"

static double total(const double *terms, int64_t count) {
  double sum = 0;
  for (int64_t i = 0; i < count; i++) sum += terms[i];
  return sum;
}

INLINE stored_sum *result_of(const Pool *pool, int64_t run) {
  return pool->sums + (IS_SORTED ? pool->runs.ids[run] : run) * width_of(pool);
}

INLINE int64_t run_count(const Pool *pool) { return IS_SORTED ? pool->runs.count : pool->is.bags; }

INLINE void sum_bag(const Pool *pool, double *restrict squares, int64_t run, int64_t length,
                    int64_t column, int count) {
  if (!SQUARED) {
    const int64_t later = least(run + RESULTS_AHEAD, run_count(pool) - 1);
    prefetch(result_of(pool, later) + column, count * sizeof(stored_sum), true);
  }
  summed_term sum[SPAN] ALIGNED;
  if (IS_SORTED) sum_run(pool, sum, run, column, count);
  else sum_entries(pool, sum, run * length, (run + 1) * length, column, count);
  if (SQUARED) {
    EACH_COLUMN(i, count) squares[i] += sum[i] * sum[i];
  } else {
    stored_sum *restrict result = result_of(pool, run) + column;
    EACH_COLUMN(i, count) result[i] = NARROW_SUM(sum[i]);
  }
}

// Sums a chunk, which is a range of whole bags that one thread takes. The ranges do not depend on
// the number of threads, so neither do the bits of the result.
static void sum_chunk(const Pool *shared, int64_t chunk) {
  const Pool own = *shared, *pool = &own;  // The compiler can see that no write changes a copy.
  const int64_t runs = run_count(pool), width = width_of(pool);
  const int64_t first = chunk * runs / own.chunks, end = (chunk + 1) * runs / own.chunks;
  const int64_t length = own.is.ids / own.is.bags;
  double squares[SPAN] ALIGNED = {0};
  const int64_t start = IS_SORTED ? own.runs.starts[first] : first * length;
  for (int64_t i = 0; i < rows_ahead(pool); i++)
    prefetch_row(pool, start + i, 0, least(width, SPAN));
  for (int64_t run = first; run < end; run++) {
    int64_t column = 0;
    for (; column + SPAN < width; column += SPAN) sum_bag(pool, squares, run, length, column, SPAN);
    sum_bag(pool, squares, run, length, column, (width - 1) % SPAN + 1);
  }
  if (SQUARED) own.squares[chunk] = total(squares, least(SPAN, width));
}

// The parts (sums.h) begin first, so a chunk waits only for those that are under way.
static void do_task(void *context, int64_t task) {
  const Pool *pool = context;
  if (task < pool->parts->count) sum_part(pool, task);
  else sum_chunk(pool, task - pool->parts->count);
}

XLA_FFI_Error *handler(XLA_FFI_CallFrame *frame) {
  if (gave_version(frame)) return NULL;
  const Sizes is = *(const Sizes *)attribute(frame)->data;
  Parts parts = {.count = IS_SORTED ? is.ids / PART : 0};
  parts.sums = malloc((parts.count * is.width + 1) * sizeof *parts.sums);
  if (!parts.sums) return out_of_memory(frame);

  void **operands = frame->args.args, **results = frame->rets.rets;
  double squares[MOST_CHUNKS];
  Pool pool = {.is = is, .sums = take(&results), .parts = &parts, .squares = squares};
  for (int k = 0; k < ARRAYS; k++) pool.arrays[k] = take(&operands);
  if (READS_POSITION) pool.history = take(&operands);
  pool.ids = take(&operands);
  pool.weights = take(&operands);
  if (IS_SORTED) pool.runs = runs_in(take(&operands), is.ids);
  if (!SQUARED) prefer_huge_pages(pool.sums, is.bags * is.width * sizeof(stored_sum));
  if (IS_SORTED && !SQUARED && pool.runs.count < is.bags)  // Some bags are empty.
    memset(pool.sums, 0, is.bags * is.width * sizeof(stored_sum));

  const int64_t cost = is.ids * (is.width + COST_OF_ROW) * (READS_POSITION ? 3 : 1);
  pool.chunks = chunks_for(cost);
  share(frame, cost / COST_OF_CHUNK, (Tasks){parts.count, pool.chunks}, do_task, &pool);
  if (SQUARED) *pool.sums = NARROW_SUM((summed_term)total(squares, pool.chunks));
  free(parts.sums);
  return NULL;
}
