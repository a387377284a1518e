// Sorts ids into runs of equal ones. Only integers move here; the rows stay where they are.
#include <stdlib.h>

enum { DIGIT_BITS = 11 };  // At most; the counts then stay in the fastest cache.

typedef struct {
  i32 id, position;
} Entry;

// Run k is entries[starts[k] : starts[k + 1]], in the order in which the ids were given.
typedef struct {
  int64_t count;
  const i32 *ids, *starts;
  const Entry *entries;
} Runs;

static size_t bytes_for_runs(int64_t count) { return 2 * (count + 1) * sizeof(Entry); }

static void sort_by_digit(Entry *to, const Entry *from, int64_t count, int shift, int bits) {
  i32 next[1 << DIGIT_BITS];
  const i32 mask = (1 << bits) - 1;
  memset(next, 0, (mask + 1) * sizeof *next);
  for (int64_t i = 0; i < count; i++) next[from[i].id >> shift & mask]++;
  for (i32 digit = 0, start = 0; digit <= mask; digit++) {
    i32 size = next[digit];
    next[digit] = start;
    start += size;
  }
  for (int64_t i = 0; i < count; i++) to[next[from[i].id >> shift & mask]++] = from[i];
}

// The runs of the ids that name one of `rows` rows, in rising order. Any other id is padding.
static Runs find_runs(const i32 *ids, int64_t count, int64_t rows, void *memory) {
  Entry *entries = memory, *other = entries + count + 1;
  int64_t listed = 0;
  i32 all_bits = 0, previous = 0;
  bool sorted = true;
  for (int64_t i = 0; i < count; i++) {
    i32 id = ids[i];
    if (id < 0 || id >= rows) continue;
    entries[listed++] = (Entry){id, (i32)i};
    all_bits |= id;
    sorted &= id >= previous;
    previous = id;
  }

  int bits = sorted ? 0 : 32 - __builtin_clz(all_bits);
  int passes = (bits + DIGIT_BITS - 1) / DIGIT_BITS;
  for (int pass = 0; pass < passes; pass++) {
    int digit_bits = (bits + passes - 1) / passes;
    sort_by_digit(other, entries, listed, pass * digit_bits, digit_bits);
    Entry *spare = entries;
    entries = other;
    other = spare;
  }

  i32 *distinct = (i32 *)other, *starts = distinct + count + 1;
  int64_t runs = 0;
  previous = -1;
  for (int64_t i = 0; i < listed; i++) {  // With no branch, which repeats would make random.
    distinct[runs] = entries[i].id;
    starts[runs] = (i32)i;
    runs += entries[i].id != previous;
    previous = entries[i].id;
  }
  starts[runs] = (i32)listed;
  return (Runs){runs, distinct, starts, entries};
}

// The first run whose id is `id` or more.
static int64_t first_run_from(const Runs *runs, int64_t id) {
  int64_t low = 0, high = runs->count;
  while (low < high) {
    int64_t middle = (low + high) / 2;
    if (runs->ids[middle] < id) low = middle + 1;
    else high = middle;
  }
  return low;
}
