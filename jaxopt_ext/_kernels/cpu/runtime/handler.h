// The function that XLA calls: a step on any number of leaves. call.py lays out its operands.
#include "ffi.h"
#include "pages.h"
#include "runs.h"
#include "terms.h"
#include "threads.h"
#include "leaf.h"
#include "walk.h"

typedef struct {
  Scalars scalars;
  int64_t part_count;
  Leaf *leaves;
} Step;

static bool are_equal(const summed_term *numbers, int64_t count) {
  return count > 0 && memcmp(numbers, numbers + 1, (count - 1) * sizeof *numbers) == 0;
}

// Keeps the runs whose rows this device holds. If the update is returned as rows, this zeroes the
// ones that no block will write: other devices' rows, and padding.
static void list_rows(Leaf *leaf, const Sorted *sorted) {
  const Runs all = runs_in(sorted, leaf->is.ids);
  const int64_t first = first_from(all.ids, all.count, leaf->first_row);
  const int64_t end = first_from(all.ids, all.count, leaf->first_row + leaf->is.rows);
  leaf->runs = (Runs){end - first, all.ids + first, all.starts + first, all.entries};
  leaf->last_entry = leaf->is.ids - 1;
  if (!leaf->merged_ids) return;

  memcpy(leaf->merged_ids, all.ids, all.count * sizeof(i32));
  memset(leaf->merged_ids + all.count, -1, (leaf->is.ids - all.count) * sizeof(i32));
  char *update = leaf->arrays[OUTPUT];
  const int64_t row_bytes = leaf->is.width * ARRAY[OUTPUT].size;
  memset(update, 0, first * row_bytes);
  memset(update + end * row_bytes, 0, (leaf->is.ids - end) * row_bytes);
  leaf->arrays[OUTPUT] = update + first * row_bytes;
}

static void read_leaf(Leaf *leaf, void ***operands, void ***results) {
  leaf->grad = take(operands);
  const Sorted *sorted = VISITS == DENSE ? NULL : take(operands);
  if (IS_WEIGHTED) {
    leaf->source_ids = take(operands);
    leaf->weights = take(operands);
  }
  for (int k = 0; k < ARRAYS; k++) {  // An array that is read and written has one buffer.
    if (ARRAY[k].read) leaf->arrays[k] = take(operands);
    if (ARRAY[k].written) leaf->arrays[k] = take(results);
  }
  if (RETURNS_UPDATE && VISITS == LISTED_ROWS) leaf->merged_ids = take(results);

  if (sorted) list_rows(leaf, sorted);
  if (IS_WEIGHTED && are_equal(leaf->weights, leaf->is.ids)) {
    leaf->weight = *leaf->weights;
    leaf->weights = NULL;
  }
  const int64_t rows = VISITS == LISTED_ROWS ? leaf->runs.count : leaf->is.rows;
  leaf->slabs = rows * leaf->is.width / slab_size(leaf);
  leaf->blocks = count_blocks(leaf);
}

static void prepare_pages(const Leaf *leaf) {
  for (int k = 0; k < ARRAYS; k++) {
    const int64_t row_bytes = ARRAY[k].size * (ARRAY[k].per_row ? 1 : leaf->is.width);
    if (ARRAY[k].read)
      ask_for_huge_pages(leaf->arrays[k], leaf->is.rows * row_bytes, leaf->is.ids * row_bytes);
  }
}

static int64_t cost_of(const Leaf *leaf) {
  if (VISITS != LISTED_ROWS) return (leaf->is.rows + leaf->is.ids) * leaf->is.width;
  return leaf->is.ids * (leaf->is.width + COST_OF_ROW);
}

// The first tasks each sum a part of a gradient (sums.h), and the others each update a chunk.
// The parts begin first, so a chunk waits only for those that are under way.
static void do_task(void *context, int64_t task) {
  const Step *step = context;
  const Leaf *leaf = step->leaves;
  if (task < step->part_count) {
    while (task >= leaf->first_part + leaf->parts->count) leaf++;
    sum_part(leaf, task - leaf->first_part);
    return;
  }
  const int64_t chunk = task - step->part_count;
  while (chunk >= leaf->first_chunk + leaf->chunks) leaf++;
  update_chunk(leaf, step->scalars, chunk - leaf->first_chunk);
}

XLA_FFI_Error *handler(XLA_FFI_CallFrame *frame) {
  if (gave_version(frame)) return NULL;
  const Geometry *geometries = attribute(frame)->data;
  const int64_t leaf_count = attribute(frame)->size * sizeof(int64_t) / sizeof(Geometry);
  int64_t summed = 0;
  for (int64_t i = 0; i < leaf_count; i++) summed += geometries[i].ids / PART * geometries[i].width;
  summed_term *const memory = malloc((summed + 1) * sizeof *memory), *next_sums = memory;
  if (!memory) return out_of_memory(frame);

  Leaf leaves[leaf_count];
  Parts parts[leaf_count];
  Step step = {.leaves = leaves};
  void **operands = frame->args.args, **results = frame->rets.rets;
  step.scalars.floats = take(&operands);
  step.scalars.integers = take(&operands);
  step.scalars.history = take(&operands);
  const u32 *salts = take(&operands), *first_rows = take(&operands);
  int64_t chunks = 0, cost = 0;
  for (int64_t i = 0; i < leaf_count; i++) {
    Leaf *leaf = &leaves[i];
    *leaf = (Leaf){.is = geometries[i], .salt = salts[i], .first_row = first_rows[i]};
    read_leaf(leaf, &operands, &results);
    if (VISITS == LISTED_ROWS) prepare_pages(leaf);

    parts[i] = (Parts){.sums = next_sums, .count = leaf->is.ids / PART};
    next_sums += parts[i].count * leaf->is.width;
    leaf->parts = &parts[i];
    leaf->first_part = step.part_count;
    step.part_count += parts[i].count;

    leaf->first_chunk = chunks;
    leaf->chunks = chunks_for(cost_of(leaf));
    chunks += leaf->chunks;
    cost += cost_of(leaf);
  }
  share(frame, cost / COST_OF_CHUNK, (Tasks){step.part_count, chunks}, do_task, &step);
  free(memory);
  return NULL;
}
