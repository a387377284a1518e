// Ids that sort.h has sorted into runs of equal ones. The rows that they stand for have not moved.

typedef struct {
  i32 id;
  i32 position;  // Where the id stood in the input, which tells its row and its weight.
} Entry;

// Run k is entries[starts[k] : starts[k + 1]], in the order in which the ids were given.
typedef struct {
  int64_t count;
  const i32 *ids, *starts;  // The ids are distinct and rising.
  const Entry *entries;
} Runs;

// For n ids, the sort's result is this header, and then two halves of n + 1 entries. One half has
// the entries. The other, which the sort needed as a spare, has the ids and the starts.
typedef struct {
  i32 count, half_with_entries;
} Sorted;

INLINE Entry *half_of(const Sorted *sorted, int64_t id_count, int half) {
  return (Entry *)(sorted + 1) + half * (id_count + 1);
}

INLINE Runs runs_in(const Sorted *sorted, int64_t id_count) {
  const i32 *ids = (const i32 *)half_of(sorted, id_count, !sorted->half_with_entries);
  const Entry *entries = half_of(sorted, id_count, sorted->half_with_entries);
  return (Runs){sorted->count, ids, ids + id_count + 1, entries};
}

// Returns the index of the first of these rising numbers that is `value` or more.
INLINE int64_t first_from(const i32 *numbers, int64_t count, int64_t value) {
  int64_t low = 0, high = count;
  while (low < high) {
    const int64_t middle = (low + high) / 2;
    if (numbers[middle] < value) low = middle + 1;
    else high = middle;
  }
  return low;
}
